#include <csignal>
#include <iostream>

#include "absl/strings/str_format.h"
#include "ir/support/files.h"
#include "onnxopt/packer.h"
#include "onnxopt/status.h"
#include "tools/driver/flags.h"
#include "tools/driver/run_paths.h"
#include "tools/pack_buffers/buffer_table.h"

namespace onnxopt {
namespace {

struct PackCommand {
  std::string input;
  std::string output;
  PackOptions options;
  std::optional<int64_t> max_steps;

  void AddFlags(Flags& flags) {
    flags.Add("IN.csv", "FILE", "Columns id,lower,upper,size; lifetimes are half-open",
              StoreText(input));
    flags.Add("-o,--output", "OUT.csv", "Write the rows here with an offset column",
              StoreText(output));
    flags.Add("--capacity", "BYTES", "Stop at the first packing that fits; fail if none is found",
              [this](const std::string& text) {
                // ParseBytes rounds beyond 2^53.
                absl::StatusOr<int64_t> bytes = ParseInteger(text, 0, INT64_MAX);
                if (!bytes.ok()) bytes = ParseBytes(text);
                if (bytes.ok()) options.capacity = *bytes;
                return bytes.status();
              });
    flags.Add("--alignment", "BYTES", "Make every offset a multiple of this",
              StoreInteger(options.alignment, 1));
    flags.Add("--time-limit", "SECONDS", "Stop searching after this long",
              [this](const std::string& text) {
                return StoreNonNegative(options.time_limit_seconds.emplace())(text);
              });
    flags.Add("--max-steps", "N", "Stop searching after this much work; 0 is greedy only",
              StoreInteger(max_steps, 0));
  }

  // Missing a capacity is a failure, so it deserves more patience than a slightly lower height.
  int64_t DefaultSteps() const {
    if (!options.capacity) return 800'000'000;
    return options.time_limit_seconds ? INT64_MAX : 20'000'000'000;
  }
};

absl::Status Run(PackCommand command, const Flags& flags) {
  RunPaths paths;
  paths.Reads(command.input);
  paths.Writes("-o", command.output);
  RETURN_IF_ERROR(paths.Check());
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(command.input));
  const absl::StatusOr<BufferTable> table = BufferTable::Parse(std::move(bytes));
  if (!table.ok()) return Within(command.input, table.status());
  for (const std::string& warning : table->warnings) {
    flags.Tell(std::cerr, "warning", absl::StrCat(command.input, ": ", warning));
  }

  command.options.max_steps = command.max_steps.value_or(command.DefaultSteps());
  const absl::StatusOr<Packing> packing = Packer(command.options).Pack(table->problem);
  if (absl::IsResourceExhausted(packing.status())) {
    const bool proven = packing.status().message().starts_with("no packing fits");
    return Invalid(command.input, ": ", packing.status().message(), "; raise --capacity",
                   proven ? "" : ", --time-limit or --max-steps");
  }
  if (!packing.ok()) return Within(command.input, packing.status());
  if (!command.output.empty()) {
    RETURN_IF_ERROR(WriteFileAtomically(command.output, table->Format(*packing)));
  }
  std::cout << absl::StrFormat("%d buffers: height %d, lower bound %d, gap %.2f%%\n",
                               table->ids.size(), packing->height, packing->lower_bound,
                               100 * packing->gap());
  return absl::OkStatus();
}

}  // namespace
}  // namespace onnxopt

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size is then an error like a full disk.
  onnxopt::Flags flags("pack-buffers", "Gives buffers with known lifetimes offsets in one arena.",
                       "Example:\n  pack-buffers buffers.csv -o packed.csv --capacity=1048576");
  onnxopt::PackCommand command;
  command.AddFlags(flags);
  if (const std::optional<int> stop = flags.Parse(argc, argv, std::cout, std::cerr)) return *stop;
  if (command.input.empty()) return flags.WrongUsage(std::cerr, "name a CSV file of buffers");
  const absl::Status status = onnxopt::Run(command, flags);
  return status.ok() ? 0 : flags.Fail(std::cerr, status);
}
