// A decoder's step is short, so a launch of its own would cost a norm or a gate more than its work.
#include <algorithm>
#include <vector>

#include "runtime/hip/products/streaming.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {
namespace {

struct StreamedJoint final : JointKernel {
  int size() const override {
    return (norm ? 1 : 0) + static_cast<int>(products.size()) + (is_gated ? 1 : 0);
  }

  absl::StatusOr<bool> TryRun(absl::Span<KernelContext* const> contexts) const override {
    const absl::Span<KernelContext* const> of_products =
        contexts.subspan(norm ? 1 : 0, products.size());
    StreamingParams params;
    absl::InlinedVector<const Tensor*, kMaxSegments> written;
    for (size_t index = 0; index < products.size(); ++index) {
      ASSIGN_OR_RETURN(const bool suits, products[index]->AddTo(params, *of_products[index]));
      if (!suits) return false;
      for (int slot = 0; slot < of_products[index]->node().num_outputs(); ++slot) {
        ASSIGN_OR_RETURN(written.emplace_back(), of_products[index]->Output(slot));
      }
    }
    if (is_gated) {
      ASSIGN_OR_RETURN(Tensor * result, contexts.back()->Output(0));
      if (written[0]->dims() != written[1]->dims()) return false;
      written = {result};
      params.is_gated = true;
      params.matrices[0].out.data = result->mutable_data();
    }
    if (norm && !AddNorm(*contexts[0], params)) return false;
    // Blocks finish in any order, so none may write what another has yet to read.
    for (const auto& [step, slot] : reads) {
      const Tensor& read = contexts[step]->input(slot);
      if (std::ranges::any_of(written, [&](const Tensor* each) { return Overlap(*each, read); }))
        return false;
    }
    for (size_t index = 1; index < written.size(); ++index) {
      if (std::any_of(written.begin(), written.begin() + index,
                      [&](const Tensor* each) { return Overlap(*each, *written[index]); }))
        return false;
    }
    return products[0]->streamer()->Launch(params, contexts[0]->stream());
  }

  bool AddNorm(const KernelContext& context, StreamingParams& params) const {
    const Tensor& x = context.input(norm->input);
    params.x = x.data();
    params.norm = {true, norm->centers, norm->rounds, norm->epsilon,
                   1.0F / static_cast<float>(x.dims().back())};
    for (const auto& [slot, data] :
         {std::pair(norm->scale, &params.norm.scale), {norm->bias, &params.norm.bias}}) {
      if (slot < 0) continue;
      *data = context.input(slot).data();
      if (context.input(slot).size() != x.dims().back() || !IsAligned(*data)) return false;
    }
    return IsAligned(params.x);
  }

  std::optional<RowNorm> norm;
  std::vector<const StreamableKernel*> products;
  bool is_gated = false;
  std::vector<std::pair<int, int>> reads;  // The steps and slots whose operands come from outside.
};

}  // namespace

std::unique_ptr<JointKernel> JoinStreamed(absl::Span<const NodeKernel> steps) {
  auto joint = std::make_unique<StreamedJoint>();
  joint->norm = RowNormOf(*steps[0].second);
  const Value* left = joint->norm ? steps[0].first->output() : nullptr;
  std::vector<const Value*> results;
  const auto is_result = [&](const Value* value) { return std::ranges::count(results, value) > 0; };
  for (const auto& [node, kernel] : steps.subspan(joint->size())) {
    const auto* product = dynamic_cast<const StreamableKernel*>(kernel);
    if (product == nullptr || product->streamer() == nullptr) break;
    if (left == nullptr) left = node->input(product->left_slot());
    if (node->input(product->left_slot()) != left || std::ranges::count(node->inputs(), left) > 1 ||
        std::ranges::any_of(node->inputs(), is_result) ||
        results.size() + node->num_outputs() > kMaxSegments ||
        (!joint->products.empty() && *product->streamer() != *joint->products[0]->streamer())) {
      break;
    }
    joint->products.push_back(product);
    results.insert(results.end(), node->outputs().begin(), node->outputs().end());
  }
  const auto count_reads = [](const Value* value) {
    return std::ranges::count_if(value->uses(),
                                 [](Use use) { return use.access() != Access::kShape; });
  };
  if (joint->products.empty() || (joint->norm && count_reads(left) != std::ssize(joint->products)))
    return nullptr;
  for (int step = 0; step < joint->size(); ++step) {
    const Node& node = *steps[step].first;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot);
      if (input != nullptr && !input->is_weight() && !(joint->norm && input == left))
        joint->reads.emplace_back(step, slot);
    }
  }
  if (results.size() == 2 && joint->size() < std::ssize(steps)) {
    const Node& last = *steps[joint->size()].first;
    joint->is_gated = last.Is("Mul") && std::ranges::is_permutation(last.inputs(), results) &&
                      last.output()->plan.layout == Layout::kRowMajor &&
                      count_reads(results[0]) == 1 && count_reads(results[1]) == 1;
  }
  return joint->size() > 1 ? std::move(joint) : nullptr;
}

}  // namespace onnxopt::hip
