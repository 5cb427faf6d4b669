#include "ir/support/files.h"
#include "tests/fuzz/targets.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

// A seed is accepted, or the fuzzer would never get past the parser. A past finding no longer
// crashes, and if it is refused then with a cause.
TEST(FuzzCorpusTest, SeedsPassAndFindingsAreHandled) {
  for (const FuzzTarget& target : FuzzTargets()) {
    const std::filesystem::path folder = std::filesystem::path("tests/fuzz/corpus") / target.name;
    ASSERT_TRUE(std::filesystem::exists(folder / "seed")) << folder;
    for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
      const absl::Status status = target.run(Must(ReadFile(path)));
      EXPECT_FALSE(path.stem() == "seed" ? !status.ok() : absl::IsInternal(status))
          << path << ": " << status;
    }
  }
}

}  // namespace
}  // namespace onnxopt
