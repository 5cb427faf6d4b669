// The items of a sequence in a run.
#ifndef ONNXOPT_RUNTIME_EXECUTE_ITEM_LIST_H_
#define ONNXOPT_RUNTIME_EXECUTE_ITEM_LIST_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "onnxopt/tensor.h"

namespace onnxopt {

// An immutable list. A copy takes constant time and a changed copy logarithmic time, so a loop that
// grows a sequence is not quadratic, wherever it inserts and whoever else holds the sequence.
//
// It is an AVL tree ordered by position. A change copies one path, and shares all other branches.
class ItemList {
 public:
  struct Branch;

  ItemList() = default;
  explicit ItemList(std::vector<Datum> items);

  int64_t size() const;
  // Positions must be in range.
  const Datum& operator[](int64_t position) const;
  ItemList Inserted(int64_t position, Datum item) const;
  ItemList Erased(int64_t position) const;

  void AppendTo(std::vector<Datum>& items) const;

 private:
  std::shared_ptr<const Branch> root_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_ITEM_LIST_H_
