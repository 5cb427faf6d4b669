// Greedy decoding through the Session API with the cache on the device. decode.py exports the model
// and runs this.
#include <chrono>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "onnxopt/session.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Input i of the model takes what output i gave: the token first, then the cache.
absl::StatusOr<std::vector<int64_t>> Decode(Session& session, const std::vector<int64_t>& prompt,
                                            int64_t count) {
  const absl::Span<Value* const> slots = session.model().graph().inputs();
  Inputs inputs;
  inputs[slots[0]->name] = Tensor::Of(DType::kInt64, {1, std::ssize(prompt)}, prompt);
  for (const Value* cache : slots.subspan(1)) {
    Dims dims;
    for (const Axis& axis : *cache->type.shape) dims.push_back(axis.size.value_or(0));
    ASSIGN_OR_RETURN(inputs[cache->name], session.Allocate(cache->type.dtype, dims, Space::kGpu));
  }
  std::vector<int64_t> tokens;
  while (std::ssize(tokens) < count) {
    ASSIGN_OR_RETURN(std::vector<Datum> outputs, session.Run(inputs));
    tokens.push_back(*outputs[0].tensor.data<int64_t>());
    for (size_t i = 0; i < slots.size(); ++i) inputs[slots[i]->name] = std::move(outputs[i]);
  }
  return tokens;
}

absl::Status Main(const std::vector<std::string>& arguments) {
  constexpr char kUsage[] = "usage: decode MODEL DEVICE PASSES COUNT TOKEN...";
  if (arguments.size() < 5) return Invalid(kUsage);
  std::vector<int64_t> numbers(arguments.size() - 2);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!absl::SimpleAtoi(arguments[i + 2], &numbers[i])) return Invalid(kUsage);
  }
  SessionOptions options{.device = arguments[1]};
  options.lowering.io = {{"cache_*", Side::kGpu}};
  ASSIGN_OR_RETURN(const auto session, Session::Load(arguments[0], options));

  std::vector<std::string> passes;
  std::vector<double> seconds;
  for (int64_t pass = 0; pass < numbers[0]; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    ASSIGN_OR_RETURN(const std::vector<int64_t> tokens,
                     Decode(*session, {numbers.begin() + 2, numbers.end()}, numbers[1]));
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    passes.push_back(absl::StrCat("[", absl::StrJoin(tokens, ","), "]"));
  }
  std::cout << R"({"device": ")" << session->device_name() << R"(", "seconds": [)"
            << absl::StrJoin(seconds, ",") << R"(], "tokens": [)" << absl::StrJoin(passes, ",")
            << "]}\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace onnxopt

int main(int argc, char** argv) {
  const absl::Status status = onnxopt::Main({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << "decode: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
