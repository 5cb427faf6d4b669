// Passes, their registry, and pipelines of them.
#ifndef ONNXOPT_PASS_H_
#define ONNXOPT_PASS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/analyses.h"
#include "onnxopt/graph.h"
#include "onnxopt/options.h"

namespace onnxopt {

class Pass;
class PassCheck;
class Target;
struct Extensions;

// Computes a node's outputs for constant folding. MakeCpuEvaluator() in session.h gives one.
class Evaluator {
 public:
  virtual ~Evaluator() = default;
  // One input a slot, null where omitted. Returns Unimplemented when it has no kernel.
  virtual absl::StatusOr<std::vector<Tensor>> Evaluate(const Node& node,
                                                       absl::Span<const Tensor* const> inputs) = 0;
};

// What the passes of one run share: options, extensions, analyses, and what they have to tell the
// user.
class PassContext {
 public:
  explicit PassContext(Options options = {});
  PassContext(Options options, Extensions extensions);
  ~PassContext();

  const Options& options() const { return options_; }
  const Extensions& extensions() const { return *extensions_; }
  Analyses& analyses() { return analyses_; }

  // Without one, only shape arithmetic is folded.
  void set_evaluator(std::shared_ptr<Evaluator> evaluator) { evaluator_ = std::move(evaluator); }
  Evaluator* evaluator() const { return evaluator_.get(); }

  // Lets Options::targets and pins name `target`.
  void AddTarget(std::shared_ptr<const Target> target);
  const std::vector<std::shared_ptr<const Target>>& added_targets() const;

  // Adds to the running pass's statistic of that name.
  void Count(std::string_view statistic, int64_t amount = 1);
  // A message is kept once, however often it is given.
  void Note(std::string message);
  void Warn(std::string message);

  // Keyed "pass.statistic".
  const std::map<std::string, int64_t>& statistics() const { return statistics_; }
  const std::vector<std::string>& notes() const { return notes_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // The rules whose names match `glob` will say, for each node that has their root's operator,
  // what they did there or why nothing.
  void ExplainRules(std::string glob) { explained_.push_back(std::move(glob)); }
  const std::vector<std::string>& explanations() const { return explanations_; }
  const std::set<std::string>& rules_run() const { return rules_run_; }

  // The passes that follow the running one in its pipeline.
  absl::Span<const std::unique_ptr<Pass>> later_passes() const { return later_passes_; }

  // `model` as it was before its first pipeline, for the reports that compare the two. It is kept
  // only under ONNX Runtime's targets, and else null.
  const Model* original(const Model& model) const {
    return original_of_ == model.id() ? original_.get() : nullptr;
  }

 private:
  friend class PassCheck;
  friend class Pipeline;
  friend class Rewriter;

  Options options_;
  std::unique_ptr<Extensions> extensions_;
  Analyses analyses_;
  std::shared_ptr<Evaluator> evaluator_;
  std::unique_ptr<const Model> original_;
  uint64_t original_of_ = 0;
  std::string running_pass_;
  absl::Span<const std::unique_ptr<Pass>> later_passes_;
  bool checks_rules_ = true;
  PassCheck* check_ = nullptr;  // Of the running pipeline.
  std::map<std::string, int64_t> statistics_;
  std::vector<std::string> notes_;
  std::vector<std::string> warnings_;
  std::vector<std::string> explained_;
  std::vector<std::string> explanations_;
  std::set<std::string> explanations_seen_;
  std::set<std::string> rules_run_;
};

// A field of a pass that pipeline text can set, as in "simplify{max-growth=4096}".
struct PassOption {
  std::string_view name;
  std::variant<bool*, int64_t*, double*, std::string*> field;
  std::string_view help;
};

class Pass {
 public:
  struct Info {
    std::string_view name;
    std::string_view summary;
    // The pass accepts a model at these stages and those between.
    Stage earliest = Stage::kPlain;
    Stage latest = Stage::kPlanned;
  };

  virtual ~Pass() = default;
  virtual Info info() const = 0;
  virtual std::vector<PassOption> options() { return {}; }
  virtual absl::Status Run(Model& model, PassContext& context) const = 0;
};

class PassRegistry {
 public:
  using Factory = std::function<std::unique_ptr<Pass>()>;

  // Holds the built-in passes.
  PassRegistry();

  // Replaces a pass of the same name.
  void Add(Factory factory);
  template <typename PassType>
  void Add() {
    Add([] { return std::make_unique<PassType>(); });
  }

  absl::StatusOr<std::unique_ptr<Pass>> Create(std::string_view name) const;
  std::vector<std::string> names() const;  // In the order of adding.

 private:
  std::vector<std::pair<std::string, Factory>> factories_;
};

class Pipeline {
 public:
  // For printing, timing and reproducers. An error from either stops the pipeline.
  struct Hooks {
    std::function<absl::Status(const Pass&, const Model&)> before;
    std::function<absl::Status(const Pass&, const Model&)> after;
  };

  // From text such as "simplify{max-growth=0},assign-devices".
  static absl::StatusOr<Pipeline> Parse(std::string_view text, const PassRegistry& registry = {});
  // The passes that lower a plain model under `options`.
  static Pipeline Default(const Options& options, const PassRegistry& registry = {});
  // The same with the rules and passes of the context's extensions.
  static absl::StatusOr<Pipeline> Extended(const PassContext& context);

  void Add(std::unique_ptr<Pass> pass) { passes_.push_back(std::move(pass)); }
  // Fails when the pipeline has no pass called `name`.
  absl::Status InsertBefore(std::string_view name, std::unique_ptr<Pass> pass);
  const std::vector<std::unique_ptr<Pass>>& passes() const { return passes_; }
  std::string ToString() const;

  // Verifies the IR after each pass that edits it, and after one that is not built in also element
  // types, shapes and attributes. An error names its pass and leaves the model part way.
  absl::Status Run(Model& model, PassContext& context, const Hooks& hooks = {}) const;

 private:
  std::vector<std::unique_ptr<Pass>> passes_;
};

// Runs the extended pipeline. A model that was lowered with the same options is only verified,
// unless there are rules to run; any other lowered one is stripped first.
absl::Status Lower(Model& model, PassContext& context, const Pipeline::Hooks& hooks = {});

}  // namespace onnxopt

#endif  // ONNXOPT_PASS_H_
