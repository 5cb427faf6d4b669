// What you add to onnx-opt. One value serves Lower, the driver and a session alike.
#ifndef ONNXOPT_EXTENSIONS_H_
#define ONNXOPT_EXTENSIONS_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "onnxopt/kernel.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"

namespace onnxopt {

struct Rule;

class RuleSet {
 public:
  // Replaces a rule of the same name. Where two match, the earlier one goes first.
  void Add(Rule rule);
  const std::vector<std::shared_ptr<const Rule>>& all() const { return rules_; }

 private:
  std::vector<std::shared_ptr<const Rule>> rules_;
};

// A user's kernel. It takes precedence over a built-in one.
struct CustomKernel {
  std::string domain;
  std::string op;
  Side side = Side::kHost;
  KernelFactory create;
};

const CustomKernel* FindCustomKernel(absl::Span<const CustomKernel> kernels, const Node& node,
                                     Side side);

struct Extensions {
  OpRegistry ops = {};
  // The pass `apply-rules` runs them together, after `simplify`. Each is also a pass by its name.
  RuleSet rules = {};
  PassRegistry passes = {};
  // Puts the pass `first` of the registry into the default pipeline, before the pass `second`.
  std::vector<std::pair<std::string, std::string>> insert_before = {};
  std::vector<std::shared_ptr<const Target>> targets = {};  // Options and pins may name them.
  std::vector<CustomKernel> kernels = {};

  // `passes`, with those that run the rules.
  PassRegistry AllPasses() const;
  // The operator has a host kernel among these, or an expansion.
  bool RunsOnHost(std::string_view domain, std::string_view op) const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_EXTENSIONS_H_
