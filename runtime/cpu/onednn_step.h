// How the kernels hold and run oneDNN's primitives.
#ifndef ONNXOPT_RUNTIME_CPU_ONEDNN_STEP_H_
#define ONNXOPT_RUNTIME_CPU_ONEDNN_STEP_H_

#include <oneapi/dnnl/dnnl.hpp>
#include <unordered_map>

#include "runtime/cpu/call.h"

namespace onnxopt::cpu {

using Desc = dnnl::memory::desc;

inline const dnnl::engine& Engine() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

// oneDNN's own scratch memory belongs to the thread that made the primitive, and a state moves from
// thread to thread.
inline dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

inline void* Borrow(Call& call, const Desc& desc) {
  return call.Temporary(DType::kUint8, {static_cast<int64_t>(desc.get_size())}).mutable_data();
}

// A primitive with its arguments, whose addresses are set for each run.
class Step {
 public:
  Step() = default;
  explicit Step(const dnnl::primitive_desc_base& description)
      : primitive_(description.get()), scratch_(description.scratchpad_desc()), stream_(Engine()) {
    if (scratch_.get_size() > 0) Declare(DNNL_ARG_SCRATCHPAD, scratch_);
  }

  // Does not exist when the two layouts are one.
  static Step Reorder(const Desc& from, const Desc& to) {
    if (from == to) return {};
    Step step(dnnl::reorder::primitive_desc(Engine(), from, Engine(), to, Attributes()));
    step.Declare(DNNL_ARG_SRC, from);
    step.Declare(DNNL_ARG_DST, to);
    return step;
  }

  bool exists() const { return static_cast<bool>(primitive_); }
  void Declare(int argument, const Desc& desc) {
    arguments_[argument] = dnnl::memory(desc, Engine(), DNNL_MEMORY_NONE);
  }
  void Set(int argument, const void* data) {
    arguments_.at(argument).set_data_handle(const_cast<void*>(data));
  }
  void Run(Call& call, const void* from, void* to) {
    Set(DNNL_ARG_SRC, from);
    Set(DNNL_ARG_DST, to);
    if (scratch_.get_size() > 0) Set(DNNL_ARG_SCRATCHPAD, Borrow(call, scratch_));
    primitive_.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  dnnl::primitive primitive_;
  Desc scratch_;
  dnnl::stream stream_;
  std::unordered_map<int, dnnl::memory> arguments_;
};

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_ONEDNN_STEP_H_
