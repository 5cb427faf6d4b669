// How Python refers to a model's parts without ever holding a pointer that can dangle.
//
// A handle is a model's id and a node's or value's id, and is looked up at each use. The model is
// either a Document, which Python owns, or one that C++ is working on, and which a Loan opens to
// the calling thread for the length of a callback.
//
// Python code can run in any conversion or allocation, and may erase anything. So a function
// converts its arguments first, then looks its handles up, and makes Python objects only from
// copies.
#ifndef ONNXOPT_PYTHON_NATIVE_HANDLES_H_
#define ONNXOPT_PYTHON_NATIVE_HANDLES_H_

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ir/support/files.h"
#include "onnxopt/rewrite.h"
#include "passes/manager/check.h"
#include "python/native/calls.h"

namespace onnxopt::python {

using MappedFiles = std::vector<std::shared_ptr<const MappedFile>>;
absl::Status CheckUnchanged(const MappedFiles& files);

struct Document {
  std::unique_ptr<Model> model;
  MappedFiles files;  // That its weights may lie in.
  std::vector<std::string> notes;

  std::unique_ptr<PassContext> lowering;  // Of the run that made it, for its reports.
  std::recursive_mutex reporting;         // Guards that.

  // Made at the first edit or question about a shape, and kept so that facts follow the edits.
  PassContext context;
  std::optional<Rewriter> rewriter;
  std::optional<PassCheck> check;  // From its first edit until it has passed.

  int readers = 0;    // Calls that read the model without the GIL.
  bool busy = false;  // The rewriter is at work, and may have called an operator's shape rule.
};

struct ModelHandle {
  std::shared_ptr<Document> document;  // Null for a model on loan.
  uint64_t id = 0;
};
ModelHandle Own(std::shared_ptr<Document> document);

template <typename Part>
struct Handle {
  ModelHandle model;
  int id = 0;  // A graph goes by that of its return node.

  bool operator==(const Handle& other) const {
    return model.id == other.model.id && id == other.id;
  }
};
using NodeHandle = Handle<Node>;
using ValueHandle = Handle<Value>;
using GraphHandle = Handle<Graph>;

inline NodeHandle HandleOf(const ModelHandle& model, const Node& node) {
  return {model, node.id()};
}
inline ValueHandle HandleOf(const ModelHandle& model, const Value& value) {
  return {model, value.id()};
}
inline GraphHandle HandleOf(const ModelHandle& model, const Graph& graph) {
  return {model, graph.return_node().id()};
}
template <typename Part>
std::optional<Handle<Part>> HandleOf(const ModelHandle& model, const Part* part) {
  return part != nullptr ? std::optional(HandleOf(model, *part)) : std::nullopt;
}

// For reading, with the GIL. Each raises StaleError if the part is gone or out of reach.
Model& Find(const ModelHandle& handle);
Node& Find(const NodeHandle& handle);
Value& Find(const ValueHandle& handle);
Graph& Find(const GraphHandle& handle);
// Raises if the weights can no longer be read.
void CheckWeights(const ModelHandle& handle);

class Loan {
 public:
  enum class Terms : uint8_t { kRead, kBuild, kEdit };  // kBuild leaves the top graph's interface.

  // `rewriter` may be null under kRead.
  Loan(Model& model, const Shapes& shapes, Rewriter* rewriter, Terms terms);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();

  ModelHandle handle() const { return {nullptr, model.id()}; }

  Model& model;
  const Shapes& shapes;
  Rewriter* const rewriter;
  const Terms terms;
  const Call* const call = Call::current();  // Within a later one, C++ is at work on the model.
  Loan* const outer;
};

// Keeps other threads from editing a model while this one reads it without the GIL. First, edits
// that were made outside a pass get the check that follows one.
class Reading {
 public:
  explicit Reading(const ModelHandle& handle);
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading();

  const Model& model;

 private:
  const std::shared_ptr<Document> document_;
};

// The sole use of a model's rewriter, for an edit or for a fact.
class Editing {
 public:
  enum class Purpose : uint8_t { kAsk, kEdit };

  Editing(const ModelHandle& handle, Purpose purpose);
  Editing(const Editing&) = delete;
  Editing& operator=(const Editing&) = delete;
  ~Editing();

  Rewriter& rewriter() const { return *rewriter_; }
  Fact FactOf(const Value& value);
  // Raises what a callback raised, and if `failed` the rewriter's error.
  void Finish(bool failed = false);
  // Raises unless the inputs, outputs and weights of `graph` may change.
  void CheckInterface(const Graph& graph) const;

  // The part, which must be of this model, and for an edit outside its functions.
  template <typename Part>
  Part& operator[](const Handle<Part>& handle) const {
    Part& part = Find(handle);
    if constexpr (std::is_same_v<Part, Graph>) {
      Admit(part);
    } else {
      Admit(part.graph());
    }
    return part;
  }

 private:
  void Admit(const Graph& graph) const;

  const ModelHandle handle_;
  const Purpose purpose_;
  const Loan* loan_ = nullptr;
  Rewriter* rewriter_ = nullptr;
  bool spoiled_ = false;
  std::optional<Call> call_;
};

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_HANDLES_H_
