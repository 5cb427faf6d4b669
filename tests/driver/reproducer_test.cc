#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "onnxopt/driver.h"
#include "onnxopt/io.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

namespace fs = std::filesystem;

struct BrokenPass : Pass {
  Info info() const override { return {.name = "broken", .summary = "Has a fault"}; }
  absl::Status Run(Model& /*model*/, PassContext& /*context*/) const override {
    return absl::InternalError("a fault");
  }
};

TEST(ReproducerTest, OneThatNobodyAskedForIsInAPrivateFolder) {
  const TemporaryFolder folder;
  const std::string input = folder / "m.onnx";
  ASSERT_OK(SaveModel(*ModelFromGraph("g (float[1] x) => (float[1] y) { y = Neg(x) }"), input));
  const absl::Cleanup restore = [usual = fs::temp_directory_path()] {
    setenv("TMPDIR", usual.c_str(), 1);
  };
  fs::create_directory(folder / "temporary");
  setenv("TMPDIR", (folder / "temporary").c_str(), 1);

  Driver driver;
  driver.passes.Add<BrokenPass>();
  const char* const arguments[] = {"onnx-opt", input.c_str(), "--passes=broken"};
  std::ostringstream said;
  ASSERT_EQ(driver.Main(3, arguments, said, said), 1);

  ASSERT_FALSE(fs::is_empty(folder / "temporary"));
  const fs::path made = *fs::directory_iterator(folder / "temporary");
  EXPECT_EQ(fs::status(made).permissions(), fs::perms::owner_all);
  EXPECT_THAT(said.str(), ::testing::HasSubstr((made / "model.onnx").string()));
  EXPECT_OK(LoadModel(made / "model.onnx"));
}

}  // namespace
}  // namespace onnxopt
