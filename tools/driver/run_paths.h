#ifndef ONNXOPT_TOOLS_DRIVER_RUN_PATHS_H_
#define ONNXOPT_TOOLS_DRIVER_RUN_PATHS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "onnxopt/options.h"

namespace onnxopt {

// Every file that one run of a program reads or writes, so that all are checked against each other
// before any work. An empty path, which is a flag that was not given, is passed over.
class RunPaths {
 public:
  void Reads(const std::string& path);
  void ReadsModel(const std::string& path);   // With its weight files.
  void ReadsDatum(const std::string& path);   // With its external data.
  void ReadsTargets(const Options& options);  // With the files that they extend.

  // `flag` names the output in messages.
  void Writes(const std::string& flag, const std::string& path);
  // With its weight file. Only a model `in_place` may replace the one that is read.
  void WritesModel(const std::string& flag, const std::string& path, bool in_place);
  // With the folders above it that are missing.
  void MakesFolder(const std::string& flag, const std::string& path);

  // Fails if an output is the same file as an input or as another output, under whatever names, or
  // if it cannot be written. Changes nothing on disk.
  absl::Status Check() const;

 private:
  struct Source {
    std::string path;
    std::string holder = {};  // The file whose weights or data it holds, if any.
    bool is_model = false;
  };
  struct Destination {
    enum class Kind : uint8_t {
      kFile,
      kModelInPlace,
      kFolder,
      kWeights,  // Saving keeps off the inputs by itself, but knows no other output.
    };

    std::string flag;
    std::string path;
    Kind kind;
  };

  absl::Status CheckOverlaps() const;

  std::vector<Source> sources_;
  std::vector<Destination> destinations_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_RUN_PATHS_H_
