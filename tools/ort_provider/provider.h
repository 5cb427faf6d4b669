// The provider of one of ONNX Runtime's sessions.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_PROVIDER_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_PROVIDER_H_

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "tools/ort_provider/import.h"
#include "tools/ort_provider/partition.h"
#include "tools/ort_provider/settings.h"

namespace onnxopt::ort {

class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* options, int gpu, const OrtLogger* logger);
  Provider(const Provider&) = delete;
  Provider& operator=(const Provider&) = delete;
  ~Provider();

 private:
  absl::Status Open(const OrtSessionOptions* options);
  absl::Status Choose(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims);
  absl::StatusOr<std::unique_ptr<Partition>> Take(Ort::ConstGraph graph, Ort::ConstNode fused);
  absl::StatusOr<std::unique_ptr<Session>> Load(std::unique_ptr<Model> model);
  absl::Status BeginRun();
  void WarnOfLeftNodes();

  const int gpu_;
  const OrtLogger* const logger_;
  // When a provider cannot be made or cannot look at a graph, ONNX Runtime goes on without it. Only
  // a failure to compile or to run reaches the user, so the cause is kept until then.
  absl::Status failure_;
  Settings settings_;
  std::shared_ptr<Memory> memory_;
  bool shares_device_ = false;  // Our sessions run on the device of `memory_`.

  Ort::KernelRegistry kernels_;
  NestedPartitions nested_;
  bool is_nested_ = false;        // Of the graph that was offered last, which is compiled next.
  std::set<std::string> inputs_;  // Of the whole model.
  bool is_whole_ = false;
  int partitions_ = 0;
  std::vector<std::string> left_;  // Of the main graph.
  std::once_flag first_run_;
};

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_PROVIDER_H_
