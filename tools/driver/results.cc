#include "tools/driver/results.h"

#include <ostream>

#include "ir/status.h"

namespace onnxopt {

absl::Status WriteResults(const Command& command, Model& model, PassContext& /*context*/,
                          Watcher& watcher, std::ostream& out) {
  if (command.print) out << PrintModel(model);
  if (command.output.empty()) return absl::OkStatus();
  watcher.Begin("save");
  const absl::Status saved = SaveModel(model, command.output, command.save);
  watcher.End();
  return saved;
}

}  // namespace onnxopt
