#include "tools/driver/command.h"

#include "absl/strings/str_split.h"
#include "onnxopt/status.h"
#include "tools/driver/lowering_flags.h"

namespace onnxopt {

void Command::AddFlags(Flags& flags) {
  const auto add_switch = [&flags](const std::string& names, bool& field, const std::string& help) {
    flags.AddSwitch(names, help, [&field] { field = true; });
  };
  flags.Add("MODEL", "FILE", "A binary, ONNX text or textproto model", StoreText(input));
  flags.Add("-o,--output", "FILE", "Write the result here", StoreText(output));
  flags.Add("--emit", "lowered|plain|ort",
            "plain: the rewritten model with no lowering; ort: with its placement for ONNX Runtime",
            [this](const std::string& text) {
              emit = text;
              return text == "lowered" || text == "plain" || text == "ort"
                         ? absl::OkStatus()
                         : Invalid("'", text, "' is none of lowered, plain and ort");
            });
  add_switch("--external-data", save.external_data, "Put the weights in a file beside the output");
  AddLoweringFlags(flags, options);

  flags.Group("Reports");
  add_switch("--explain", explain, "Say why nodes are on the CPU, and what would move them");
  flags.Add("--report", "FILE.json|.html", "Write the whole plan", [this](const std::string& path) {
    reports.push_back(path);
    return path.ends_with(".json") || path.ends_with(".html")
               ? absl::OkStatus()
               : Invalid("'", path, "' ends in neither .json nor .html");
  });
  flags.Add("--max-copies", "N", "Fail on more inner copies, or Memcpy nodes",
            StoreInteger(max_copies, 0));
  add_switch("--no-cpu-fallback", no_cpu_fallback,
             "Fail when a node falls back to the CPU, or --gpu-memory moves one");
  add_switch("-q,--quiet", quiet, "Print no summary and no notes");

  flags.Group("Passes");
  flags.Add("--passes", "'a,b{key=value}'", "Run these instead of the default pipeline",
            StoreText(passes));
  AddExtensionFlag(flags, extensions);
  flags.Add("--explain-rule", "GLOB", "Say at each node why these rules did or did not apply",
            AppendText(explained_rules));
  add_switch("--print", print, "Print the resulting IR instead of the summary");
  flags.Add("--print-after", "PASS|all", "Print the IR after a pass",
            [this](const std::string& text) {
              for (const std::string_view name : absl::StrSplit(text, ',')) {
                print_after.emplace_back(name);
              }
              return absl::OkStatus();
            });
  add_switch("--time-passes", time_passes, "Print how long each pass took");
  add_switch("--stats", statistics, "Print what each pass counted");
  flags.Add("--reproducer", "FILE", "If a pass fails, save the model that it was given here",
            StoreText(reproducer));
  add_switch("--list-passes", list_passes, "List the passes and their options");
  add_switch("--list-targets", list_targets, "List the built-in targets");
}

RunPaths Command::Paths() const {
  RunPaths paths;
  paths.ReadsModel(input);
  paths.ReadsTargets(options);
  for (const std::string& library : extensions) paths.Reads(library);
  paths.WritesModel("-o", output, /*in_place=*/true);
  paths.WritesModel("--reproducer", reproducer, /*in_place=*/false);
  for (const std::string& report : reports) paths.Writes("--report", report);
  return paths;
}

}  // namespace onnxopt
