#include "runtime/cpu/registry.h"

#include <algorithm>
#include <exception>
#include <map>
#include <new>
#include <stdexcept>

#include "absl/strings/str_join.h"
#include "ir/ops/state.h"
#include "passes/fusion/fused.h"
#include "runtime/cpu/cpu_kernels.h"

namespace onnxopt {
namespace cpu {
namespace {

const std::map<std::string_view, const Operator*>& Table() {
  static const auto* const table = [] {
    auto* result = new std::map<std::string_view, const Operator*>;
    for (Operators family : {
             AttentionOperators(),   BinaryOperators(),        CastOperators(),
             ConvolutionOperators(), DetectionOperators(),     DeterminantOperators(),
             EinsumOperators(),      FusedMatMulOperators(),   FusedRowOperators(),
             GatherOperators(),      GeneratorOperators(),     MatMulOperators(),
             MlFeatureOperators(),   MlSvmOperators(),         MlTreeOperators(),
             MovementOperators(),    NormalizationOperators(), PoolOperators(),
             QuantizeOperators(),    RandomOperators(),        RecurrentOperators(),
             ReduceOperators(),      RegexOperators(),         ResizeOperators(),
             SamplingOperators(),    SelectionOperators(),     SequenceOperators(),
             SignalOperators(),      TextOperators(),          UnaryOperators(),
             UniqueOperators(),      WriteRowsOperators(),
         }) {
      for (const Operator& entry : family) result->emplace(entry.name, &entry);
    }
    return result;
  }();
  return *table;
}

unsigned ClassOf(DType dtype) {
  if (dtype == DType::kComplex64 || dtype == DType::kComplex128) return kComplex;
  if (dtype == DType::kString) return kStrings;
  if (dtype == DType::kBool) return kBooleans;
  if (IsFloat(dtype)) return kFloats;
  return IsInteger(dtype) ? kIntegers : 0;
}

// Passes what is not known yet.
absl::Status CheckInput(const Operator& entry, int slot, TypeKind kind, DType dtype) {
  if (kind == TypeKind::kUnknown) return absl::OkStatus();
  if (kind != TypeKind::kTensor) {
    if (entry.flags & kContainers) return absl::OkStatus();
    return Unsupported("the CPU kernel of ", entry.name, " needs a tensor as input ", slot);
  }
  const unsigned allowed = entry.flags | (slot == 0 ? 0 : kNumbers | kBooleans);
  if (dtype == DType::kUndefined || (allowed & ClassOf(dtype))) return absl::OkStatus();
  return Unsupported("the CPU kernel of ", entry.name, " does not take ", DTypeName(dtype),
                     " as input ", slot);
}

class HostKernel final : public Kernel {
 public:
  HostKernel(const Operator& entry, std::unique_ptr<KernelState> prepared)
      : entry_(entry), prepared_(std::move(prepared)) {}

  absl::Status Run(KernelContext& context) const override {
    try {
      return RunCall(context);
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError("the host ran out of memory");
    } catch (const std::length_error&) {
      return absl::ResourceExhaustedError("the host ran out of memory");
    } catch (const std::exception& error) {
      return Internal(error.what());
    }
  }

 private:
  absl::Status RunCall(KernelContext& context) const {
    Call call(context, prepared_.get());
    for (int slot = 0; slot < call.node().num_inputs(); ++slot) {
      if (!call.has_input(slot)) continue;
      const Datum& datum = context.datum(slot);
      RETURN_IF_ERROR(CheckInput(entry_, slot, datum.kind, datum.tensor.dtype()));
    }
    if (!(entry_.flags & kOwnOutputs)) {
      ASSIGN_OR_RETURN(const bool has_work, call.AllocateOutputs());
      if (!has_work) return absl::OkStatus();
    }
    RETURN_IF_ERROR(entry_.run(call));
    return call.Finish();
  }

  const Operator& entry_;
  std::unique_ptr<KernelState> prepared_;
};

}  // namespace

absl::Status CheckChoice(const Node& node, std::string_view key,
                         std::initializer_list<std::string_view> known) {
  const std::string* value = node.Get<std::string>(key);
  if (value == nullptr || std::ranges::find(known, *value) != known.end()) return absl::OkStatus();
  return Unsupported("the CPU kernel of ", node.op, " does not know ", key, " '", *value,
                     "'; it knows ", absl::StrJoin(known, ", "));
}

absl::Status CheckHostCall(const Node& call) {
  const bool is_plain = call.graph().model().plan.stage == Stage::kPlain;
  return is_plain ? absl::OkStatus() : Unsupported("it is a GPU's call");
}

}  // namespace cpu

absl::StatusOr<std::unique_ptr<Kernel>> CreateCpuKernel(const Node& node, const Shapes& shapes) {
  const bool is_numbered = FusedKindOf(node) || IsStateOp(node);
  const std::string name = absl::StrCat(
      node.domain, node.domain.empty() ? "" : "::", is_numbered ? PlanOpOf(node) : node.op);
  const auto found = cpu::Table().find(name);
  if (found == cpu::Table().end()) return Unsupported("the CPU has no kernel for ", name);
  const cpu::Operator& entry = *found->second;
  for (int slot = 0; slot < std::max(node.num_inputs(), entry.required_inputs); ++slot) {
    if (const Value* input = node.input(slot)) {
      RETURN_IF_ERROR(cpu::CheckInput(entry, slot, shapes[*input].kind, shapes[*input].dtype));
    } else if (slot < entry.required_inputs || (entry.flags & cpu::kVariadic)) {
      return Invalid(name, " needs input ", slot);
    }
  }
  std::unique_ptr<KernelState> prepared;
  if (entry.prepare != nullptr) {
    ASSIGN_OR_RETURN(prepared, entry.prepare(node, shapes));
  }
  return std::make_unique<cpu::HostKernel>(entry, std::move(prepared));
}

std::vector<std::string> CpuOperators() {
  std::vector<std::string> names;
  for (const auto& [name, entry] : cpu::Table()) names.emplace_back(name);
  return names;
}

}  // namespace onnxopt
