// The tables that operators on text and classical models keep in their attributes.
#ifndef ONNXOPT_RUNTIME_CPU_TABLES_H_
#define ONNXOPT_RUNTIME_CPU_TABLES_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "runtime/cpu/call.h"

namespace onnxopt::cpu {

// The first of these attributes that is given and not empty, as a tensor: each may be one number or
// string, a list of them, or a tensor. An empty tensor if there is none.
Tensor ReadTable(const Node& node, std::initializer_list<std::string_view> names);
// The same as numbers; empty for strings.
std::vector<double> ReadNumbers(const Node& node, std::initializer_list<std::string_view> names);

// Strings go only to strings; numbers convert.
absl::Status CopyElement(const Tensor& from, int64_t source, Tensor& to, int64_t target);

// Fails unless `datum` is a map whose values are single numbers or strings.
absl::Status CheckMap(const Datum& datum);

// Finds strings or numbers in a table. Every NaN is one key.
class KeyIndex {
 public:
  KeyIndex() = default;
  // Of equal keys, the last counts unless `first_counts`.
  explicit KeyIndex(const Tensor& keys, bool first_counts = false);

  // The position of the key that equals element `index` of `tensor`.
  std::optional<int64_t> Find(const Tensor& tensor, int64_t index) const;
  // Fails unless `tensor` holds strings exactly if the keys do.
  absl::Status Check(const Tensor& tensor) const;

 private:
  std::string KeyOf(const Tensor& tensor, int64_t index) const;

  DType dtype_ = DType::kUndefined;
  absl::flat_hash_map<std::string, int64_t> positions_;
};

// What the attribute post_transform names.
enum class PostTransform : uint8_t { kNone, kSoftmax, kLogistic, kSoftmaxZero, kProbit };
absl::StatusOr<PostTransform> ReadPostTransform(const Node& node);
void PostProcess(PostTransform transform, absl::Span<double> scores);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_TABLES_H_
