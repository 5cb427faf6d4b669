#include "tools/golden/golden.h"

int main(int argc, char** argv) {
  std::error_code ignored;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", ignored);
  return onnxopt::GoldenMain(argc, argv, self.parent_path());
}
