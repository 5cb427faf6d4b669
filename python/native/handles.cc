#include "python/native/handles.h"

#include "absl/cleanup/cleanup.h"
#include "onnxopt/io.h"

namespace onnxopt::python {
namespace {

thread_local Loan* innermost_loan = nullptr;

[[noreturn]] void RaiseStale(std::string_view message) {
  throw Failure(absl::AbortedError(message));
}
[[noreturn]] void Refuse(std::string_view message) {
  throw Failure(absl::FailedPreconditionError(message));
}

const Loan& LoanOf(const ModelHandle& handle) {
  for (const Loan* loan = innermost_loan; loan != nullptr; loan = loan->outer) {
    if (loan->model.id() == handle.id) return *loan;
  }
  RaiseStale(
      "this belongs to a model that was handed to a pass, a rule or an expansion, and can be used "
      "only there, on its thread; look it up again in the result");
}

constexpr char kAtWork[] = "the model is being changed, by another thread or an unfinished call";

// Runs `work`, which may call shape rules in Python, with the document closed to all others.
void Occupy(Document& document, absl::FunctionRef<absl::Status()> work) {
  Call call;
  document.busy = true;
  const absl::Cleanup leave = [&] { document.busy = false; };
  call.Finish(work());
}

}  // namespace

absl::Status CheckUnchanged(const MappedFiles& files) {
  for (const auto& file : files) RETURN_IF_ERROR(file->CheckUnchanged());
  return absl::OkStatus();
}

ModelHandle Own(std::shared_ptr<Document> document) {
  const uint64_t id = document->model->id();
  return {std::move(document), id};
}

Model& Find(const ModelHandle& handle) {
  return handle.document != nullptr ? *handle.document->model : LoanOf(handle).model;
}

Node& Find(const NodeHandle& handle) {
  Node* node = Find(handle.model).FindNode(handle.id);
  if (node == nullptr) RaiseStale("the node has been erased");
  return *node;
}

Value& Find(const ValueHandle& handle) {
  Value* value = Find(handle.model).FindValue(handle.id);
  if (value == nullptr) RaiseStale("the value has been erased");
  return *value;
}

Graph& Find(const GraphHandle& handle) {
  const Node* end = Find(handle.model).FindNode(handle.id);
  if (end == nullptr) RaiseStale("the graph has been erased");
  return end->graph();
}

void CheckWeights(const ModelHandle& handle) {
  if (handle.document != nullptr) Check(CheckUnchanged(handle.document->files));
}

Loan::Loan(Model& model, const Shapes& shapes, Rewriter* rewriter, Terms terms)
    : model(model),
      shapes(shapes),
      rewriter(rewriter),
      terms(terms),
      outer(std::exchange(innermost_loan, this)) {}

Loan::~Loan() { innermost_loan = outer; }

Reading::Reading(const ModelHandle& handle) : model(Find(handle)), document_(handle.document) {
  CheckWeights(handle);
  if (document_ != nullptr ? document_->busy : LoanOf(handle).call != Call::current()) {
    Refuse(kAtWork);
  }
  if (document_ == nullptr) return;
  if (document_->check) {
    document_->rewriter.reset();
    Occupy(*document_, [&] {
      RETURN_IF_ERROR(VerifyModel(model));
      return Within("the edited model", document_->check->After(*document_->model));
    });
    document_->check.reset();
  }
  ++document_->readers;
}

Reading::~Reading() {
  if (document_ != nullptr) --document_->readers;
}

Editing::Editing(const ModelHandle& handle, Purpose purpose) : handle_(handle), purpose_(purpose) {
  Document* document = handle.document.get();
  if (document == nullptr) loan_ = &LoanOf(handle);
  if (document != nullptr ? document->busy : loan_->call != Call::current()) Refuse(kAtWork);
  if (purpose == Purpose::kEdit) {
    if (Find(handle).plan.stage != Stage::kPlain) {
      Refuse(
          "a lowered model cannot be edited, since its plan would no longer hold; edit the "
          "original or its plain(), or run the pass before assign-devices");
    }
    if (document != nullptr && document->readers > 0) Refuse("another call is reading the model");
    if (loan_ != nullptr && loan_->terms == Loan::Terms::kRead) Refuse("a check cannot edit");
  }
  CheckWeights(handle);
  if (purpose == Purpose::kEdit && document != nullptr && !document->check) {
    PassCheck check(document->context);
    Occupy(*document, [&] {
      check.Before(*document->model);
      return absl::OkStatus();
    });
    document->check.emplace(std::move(check));
  }
  call_.emplace();
  if (document == nullptr) {
    rewriter_ = loan_->rewriter;
    return;
  }
  if (!document->rewriter) document->rewriter.emplace(*document->model, document->context);
  rewriter_ = &*document->rewriter;
  document->busy = true;
}

Editing::~Editing() {
  if (handle_.document == nullptr) return;
  // Its error would stand for good, and its facts may lack what a failed callback owed them.
  if (spoiled_) {
    handle_.document->rewriter.reset();
    handle_.document->context.analyses().Clear();
  }
  handle_.document->busy = false;
}

Fact Editing::FactOf(const Value& value) {
  Fact fact = (loan_ != nullptr ? loan_->shapes : rewriter_->shapes())[value];
  Finish(/*failed=*/rewriter_ != nullptr);
  return fact;
}

void Editing::Finish(bool failed) {
  spoiled_ = true;
  call_->Finish(failed ? rewriter_->status() : absl::OkStatus());
  spoiled_ = false;
}

void Editing::CheckInterface(const Graph& graph) const {
  if (loan_ != nullptr && loan_->terms == Loan::Terms::kBuild && graph.parent() == nullptr) {
    Refuse("an expansion cannot change its inputs, and gives its outputs by returning them");
  }
}

void Editing::Admit(const Graph& graph) const {
  if (graph.model().id() != handle_.id) Check(Invalid("a node or value is of another model"));
  if (purpose_ == Purpose::kEdit && graph.function() != nullptr) {
    Refuse("a function's body cannot be edited; the pass inline-functions puts it in its calls");
  }
}

}  // namespace onnxopt::python
