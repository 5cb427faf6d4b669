#include "tools/golden/golden.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "ir/support/file_identity.h"
#include "ir/support/files.h"
#include "onnxopt/status.h"
#include "tools/driver/flags.h"
#include "tools/driver/lowering_flags.h"
#include "tools/driver/run_paths.h"
#include "tools/golden/script.h"

namespace onnxopt {
namespace {

namespace fs = std::filesystem;

std::string Quoted(const std::string& text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

absl::StatusOr<std::string> RunShell(const std::string& command, int& status) {
  FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) return absl::ErrnoToStatus(errno, "cannot start a shell");
  std::string output;
  char block[4096];
  while (const size_t count = fread(block, 1, sizeof block, pipe)) output.append(block, count);
  const int ending = pclose(pipe);
  status = WIFEXITED(ending) ? WEXITSTATUS(ending) : 128 + WTERMSIG(ending);
  return output;
}

struct Runner {
  const fs::path programs;
  std::string search_path = programs.string() + ":";
  std::vector<std::string> extensions;
  bool update = false;

  // Whether the test passed. Prints how it differs when it did not.
  absl::StatusOr<bool> Run(const fs::path& test) const {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(test));
    ASSIGN_OR_RETURN(std::vector<Section> sections, ParseScript(text));
    std::string root = fs::temp_directory_path() / "onnx-golden-XXXXXX";
    if (mkdtemp(root.data()) == nullptr) return absl::ErrnoToStatus(errno, "cannot make " + root);
    const absl::Cleanup remove = [&] { fs::remove_all(root); };
    const fs::path folder = fs::path(root) / "run";
    fs::create_directory(folder);
    for (const Section& section : sections) {
      if (section.kind != Section::Kind::kFile) continue;
      fs::create_directories((folder / section.head).parent_path());
      RETURN_IF_ERROR(WriteFileAtomically(folder / section.head, section.body));
    }

    RETURN_IF_ERROR(WriteWrappers(fs::path(root) / "bin"));
    const std::string prefix =
        absl::StrCat("exec 2>&1 </dev/null; cd ", Quoted(folder),
                     "; export LC_ALL=C PATH=", Quoted(root + "/bin:" + search_path),
                     "\"$PATH\" TEST_DIR=", Quoted(fs::absolute(test).parent_path()), "; ");
    bool same = true;
    for (Section& section : sections) {
      if (section.kind != Section::Kind::kCommand) continue;
      int status = 0;
      ASSIGN_OR_RETURN(const std::string output, RunShell(prefix + section.head, status));
      const std::string actual = Transcript(output, status);
      // Blank lines may set commands apart.
      if (absl::StripTrailingAsciiWhitespace(actual) ==
          absl::StripTrailingAsciiWhitespace(section.body)) {
        continue;
      }
      same = false;
      if (!update) RETURN_IF_ERROR(PrintDifference(test, section, actual, root));
      section.body = actual;
    }
    if (same || !update) return same;
    RETURN_IF_ERROR(WriteFileAtomically(fs::canonical(test), FormatScript(sections)));
    std::cout << "updated " << test.string() << '\n';
    return true;
  }

  // Scripts that stand for onnx-opt and onnx-run, and give them the extensions.
  absl::Status WriteWrappers(const fs::path& folder) const {
    if (extensions.empty()) return absl::OkStatus();
    fs::create_directory(folder);
    for (const char* name : {"onnx-opt", "onnx-run"}) {
      std::string script = "#!/bin/sh\nexec " + Quoted(programs / name);
      for (const std::string& path : extensions)
        script += " --extension=" + Quoted(fs::absolute(path));
      RETURN_IF_ERROR(WriteFileAtomically(folder / name, script + " \"$@\"\n"));
      fs::permissions(folder / name, fs::perms::owner_all);
    }
    return absl::OkStatus();
  }

  static absl::Status PrintDifference(const fs::path& test, const Section& command,
                                      const std::string& actual, const fs::path& folder) {
    RETURN_IF_ERROR(WriteFileAtomically(folder / "expected", command.body));
    RETURN_IF_ERROR(WriteFileAtomically(folder / "actual", actual));
    int status = 0;
    ASSIGN_OR_RETURN(const std::string difference,
                     RunShell("cd " + Quoted(folder) + " && diff -u expected actual", status));
    std::cout << test.string() << ':' << command.line << ": FAILED: " << command.head << '\n'
              << (status == 1 ? difference : actual);
    return absl::OkStatus();
  }
};

absl::Status Collect(const fs::path& path, std::vector<fs::path>& tests) {
  if (!fs::exists(path)) return Invalid("'", path.string(), "' does not exist");
  if (!fs::is_directory(path)) tests.push_back(path);
  std::error_code not_a_folder;
  for (const fs::path& entry : fs::recursive_directory_iterator(path, not_a_folder)) {
    if (entry.extension() == ".test") tests.push_back(entry);
  }
  return absl::OkStatus();
}

int RunTests(int argc, const char* const* argv, const fs::path& programs) {
  Flags flags("onnx-golden", "Runs golden tests: commands, with the output that they should give.",
              "Examples:\n  onnx-golden tests/golden\n  onnx-golden --update tests/golden/a.test");
  Runner runner{programs};
  std::vector<fs::path> tests;
  flags.Add("TESTS", "PATH...", "Test files, or folders to search for *.test",
            [&](const std::string& path) { return Collect(path, tests); });
  flags.AddSwitch("--update", "Rewrite the expectations", [&] { runner.update = true; });
  flags.Add("--path", "DIR", "Look for programs here too", [&](const std::string& folder) {
    runner.search_path += fs::absolute(folder).string() + ":";
    return absl::OkStatus();
  });
  AddExtensionFlag(flags, runner.extensions);
  if (const std::optional<int> stop = flags.Parse(argc, argv, std::cout, std::cerr)) return *stop;
  if (tests.empty()) return flags.WrongUsage(std::cerr, "no *.test file was named or found");

  // Else --update would write the same failure into every test.
  Extensions loaded;
  if (const absl::Status status = LoadExtensions(runner.extensions, loaded); !status.ok()) {
    return flags.Fail(std::cerr, status);
  }

  std::ranges::sort(tests);
  if (runner.update) {
    // A test that was named twice, or through a link, is rewritten once and where it is.
    std::set<FileIdentity> seen;
    std::erase_if(
        tests, [&](const fs::path& test) { return !seen.insert(FileIdentity::Of(test)).second; });
    RunPaths paths;
    for (const fs::path& test : tests) paths.Writes("--update", fs::canonical(test));
    if (const absl::Status status = paths.Check(); !status.ok())
      return flags.Fail(std::cerr, status);
  }
  size_t failed = 0;
  for (const fs::path& test : tests) {
    const absl::StatusOr<bool> passed = runner.Run(test);
    if (!passed.ok()) flags.Fail(std::cerr, Within(test.string(), passed.status()));
    if (!passed.value_or(false)) ++failed;
  }
  std::cout << tests.size() - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : kExitFailed;
}

}  // namespace

int GoldenMain(int argc, const char* const* argv, const fs::path& programs) {
  try {
    return RunTests(argc, argv, programs);
  } catch (const fs::filesystem_error& error) {
    std::cerr << "onnx-golden: error: " << error.what() << '\n';
    return kExitFailed;
  }
}

}  // namespace onnxopt
