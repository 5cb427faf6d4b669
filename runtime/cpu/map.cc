#include "runtime/cpu/map.h"

#include <algorithm>
#include <cstddef>

#include "ir/support/parts.h"
#include "runtime/cpu/call.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kBlock = 512;

struct alignas(64) Buffer {
  std::array<std::byte, kBlock * 16> bytes;
};

// Hands out one operand a block at a time.
class OperandStream {
 public:
  void Open(const Operand& operand, const Tensor& result) {
    tensor_ = operand.tensor;
    as_ = operand.as;
    width_ = Width(*tensor_);
    dense_ = tensor_->size() == result.size();
    if (dense_) return;
    rows_ = {result.dims(), BroadcastStrides(tensor_->dims(), result.dims()),
             Dims(result.rank(), 0)};
    rows_.Simplify();
    length_ = rows_.dims.back();
    step_ = rows_.from.back();
    rows_.RemoveAxis(rows_.dims.size() - 1);
  }

  // No block is longer than the one before it.
  const void* Read(int64_t begin, int64_t count, Buffer& spare) {
    if (repeats_) return buffer_.bytes.data();
    repeats_ = tensor_->size() == 1;
    const bool converts = tensor_->dtype() != as_;
    const std::byte* data = dense_ ? tensor_->data<std::byte>() + begin * width_
                                   : Gather(begin, count, converts ? spare : buffer_);
    if (!converts) return data;
    Convert(data, tensor_->dtype(), buffer_.bytes.data(), as_, count);
    return buffer_.bytes.data();
  }

 private:
  const std::byte* Gather(int64_t begin, int64_t count, Buffer& into) const {
    Cursor row(rows_, begin / length_);
    for (int64_t done = 0, column = begin % length_; done < count; column = 0, row.Next()) {
      const int64_t run = std::min(count - done, length_ - column);
      const std::byte* first = tensor_->data<std::byte>() + (row.from() + column * step_) * width_;
      if (run == count && step_ == 1) return first;
      CopyRun(width_, first, step_, into.bytes.data() + done * width_, 1, run);
      done += run;
    }
    return into.bytes.data();
  }

  Buffer buffer_;
  const Tensor* tensor_ = nullptr;
  Walk rows_;
  int64_t length_ = 0;
  int64_t step_ = 0;
  DType as_ = DType::kUndefined;
  int width_ = 0;
  bool dense_ = false;
  bool repeats_ = false;
};

}  // namespace

void Map(Loop loop, std::initializer_list<Operand> operands, Tensor& result, DType result_as,
         Parameters parameters) {
  const int64_t size = result.size();
  const int width = Width(result);
  const bool converts = result.dtype() != result_as;
  ParallelFor(PartsOf(size, kBlock), kBlock, [&](int64_t first, int64_t last) {
    std::array<OperandStream, kMaxOperands> sources;
    Buffer spare;
    for (size_t i = 0; i < operands.size(); ++i) sources[i].Open(operands.begin()[i], result);
    Block block{.parameters = parameters};
    for (int64_t begin = first * kBlock; begin < last * kBlock; begin += kBlock) {
      block.count = std::min(kBlock, size - begin);
      for (size_t i = 0; i < operands.size(); ++i) {
        block.in[i] = sources[i].Read(begin, block.count, spare);
      }
      std::byte* target = result.mutable_data<std::byte>() + begin * width;
      block.out = converts ? spare.bytes.data() : target;
      loop(block);
      if (converts) Convert(block.out, result_as, target, result.dtype(), block.count);
    }
  });
}

}  // namespace onnxopt::cpu
