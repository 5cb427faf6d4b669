// simplify: repeats the rewrites until none applies. Each is also a pass of its own.
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// Rewrites that look at who reads a value come after RemoveDead.
constexpr Rewrite* kRound[] = {FoldBranches, RemoveNoOps,     FoldConstants, SettleZeros,
                               FoldShapes,   RemoveDead,      MergeChains,   FoldIntoConv,
                               NameIdioms,   MergeDuplicates, RemoveDead};

struct RewritePass : Pass {
  RewritePass(std::string_view name, std::string_view summary, absl::Span<Rewrite* const> round,
              bool inlines)
      : name(name), summary(summary), round(round.begin(), round.end()), inlines(inlines) {}

  Info info() const override { return {name, summary, Stage::kPlain, Stage::kPlain}; }

  std::vector<PassOption> options() override {
    if (std::ranges::find(round, &FoldConstants) == round.end()) return {};
    return {{"max-growth", &limits.one_fold, "Bytes by which one fold may grow the weights."},
            {"max-total-growth", &limits.total, "Bytes by which all folds may."},
            {"keep-levels", &limits.keep_levels, "Leave weights in 8-bit and 16-bit integers."},
            {"max-rounds", &max_rounds, "How often the rewrites are repeated at most."}};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    RETURN_IF_ERROR(Normalize(model, context));
    if (inlines) RETURN_IF_ERROR(InlineFunctions(model, context));
    Rewriter r(model, context);
    WeightBudget budget = limits;
    return Repeat(r, round.empty() ? 0 : max_rounds, [&] {
      for (Rewrite* rewrite : round) RETURN_IF_ERROR(rewrite(r, budget));
      return absl::OkStatus();
    });
  }

  std::string_view name;
  std::string_view summary;
  std::vector<Rewrite*> round;
  bool inlines;
  WeightBudget limits;
  int64_t max_rounds = kMaxRounds;
};

std::unique_ptr<Pass> Alone(std::string_view name, std::string_view summary, Rewrite* rewrite) {
  return std::make_unique<RewritePass>(name, summary, absl::MakeConstSpan(&rewrite, 1), false);
}

}  // namespace

absl::Status Repeat(Rewriter& r, int64_t max_rounds, absl::FunctionRef<absl::Status()> round) {
  absl::Status status;
  for (int64_t count = 0; count < max_rounds && status.ok(); ++count) {
    RETURN_IF_ERROR(r.Refresh());
    const uint64_t before = r.model().revision();
    r.Keeping([&] { status = round(); });
    if (r.model().revision() == before) break;
  }
  return status;
}

absl::Status SweepAs(Rewriter& r, std::string_view statistic, std::vector<Rule> rules) {
  for (Rule& rule : rules) rule.statistic = statistic;
  return r.Sweep(rules);
}

std::unique_ptr<Pass> MakeSimplify() {
  return std::make_unique<RewritePass>(
      "simplify", "Inlines functions, then folds, merges and removes until nothing changes.",
      kRound, true);
}

std::unique_ptr<Pass> MakeInlineFunctions() {
  return std::make_unique<RewritePass>("inline-functions",
                                       "Replaces calls of local functions with their bodies.",
                                       absl::Span<Rewrite* const>(), true);
}

std::unique_ptr<Pass> MakeFoldBranches() {
  return Alone("fold-branches", "Replaces an If whose condition is known with its branch.",
               FoldBranches);
}

std::unique_ptr<Pass> MakeRemoveNoOps() {
  return Alone("remove-no-ops", "Removes nodes that hand an input on unchanged.", RemoveNoOps);
}

std::unique_ptr<Pass> MakeFoldConstants() {
  return Alone("fold-constants", "Computes the nodes whose results are the same in every run.",
               FoldConstants);
}

std::unique_ptr<Pass> MakeSettleZeros() {
  return Alone("settle-zeros", "Sets allowzero on a Reshape that meets a zero in no run.",
               SettleZeros);
}

std::unique_ptr<Pass> MakeFoldShapes() {
  return Alone("fold-shapes", "Shortens the arithmetic on dynamic sizes.", FoldShapes);
}

std::unique_ptr<Pass> MakeMergeChains() {
  return Alone("merge-chains",
               "Makes one node of successive reshapes, transposes, casts or slices.", MergeChains);
}

std::unique_ptr<Pass> MakeFoldIntoConv() {
  return Alone("fold-into-conv",
               "Folds BatchNormalization, scales and biases into the convolution before them.",
               FoldIntoConv);
}

std::unique_ptr<Pass> MakeNameIdioms() {
  return Alone("name-idioms", "Uses the operator that ONNX has for what exporters spell out.",
               NameIdioms);
}

std::unique_ptr<Pass> MakeMergeDuplicates() {
  return Alone("merge-duplicates", "Merges equal nodes and equal small constants.",
               MergeDuplicates);
}

std::unique_ptr<Pass> MakeRemoveDead() {
  return Alone("remove-dead", "Removes nodes, results and weights that nothing reads.", RemoveDead);
}

}  // namespace onnxopt
