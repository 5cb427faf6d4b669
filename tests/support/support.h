// What most tests need. Tests run in the repository's root.
#ifndef ONNXOPT_TESTS_SUPPORT_SUPPORT_H_
#define ONNXOPT_TESTS_SUPPORT_SUPPORT_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define EXPECT_OK(expression) EXPECT_EQ(::onnxopt::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::onnxopt::StatusOf(expression), absl::OkStatus())
// Expects an error whose message holds `text`.
#define EXPECT_ERROR(expression, text) \
  EXPECT_THAT(std::string(::onnxopt::StatusOf(expression).message()), ::testing::HasSubstr(text))

// The value, or an exception that fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// A model from a graph in ONNX's text syntax, with no model header. Other domains are at version 1.
std::unique_ptr<Model> ModelFromGraph(std::string_view graph, int opset = 18);

// The node, or the value, of that name at any depth.
Node& NodeNamed(const Model& model, std::string_view name);
Value& ValueNamed(const Model& model, std::string_view name);

// The folder that ONNXOPT_MODELS names.
std::optional<std::filesystem::path> SharedModels();

// A fresh folder, removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_SUPPORT_SUPPORT_H_
