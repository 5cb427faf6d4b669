// Einsum, as batched matrix products of one operand after another.
#include <algorithm>
#include <vector>

#include "ir/ops/matmul.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

// A tensor with its stride along every label: zero along those that it lacks.
template <typename T>
struct Term {
  const T* data;
  Dims strides;
};

Dims Joined(const Dims& a, const Dims& b, const Dims& c) {
  Dims all = a;
  all.insert(all.end(), b.begin(), b.end());
  all.insert(all.end(), c.begin(), c.end());
  return all;
}

// `term` as a dense tensor with `labels` for axes.
template <typename T>
const T* Arrange(Call& call, const Term<T>& term, const Dims& sizes, const Dims& labels) {
  const Dims dims = Permuted(sizes, labels);
  const Walk walk{dims, Permuted(term.strides, labels), RowMajorStrides(dims)};
  if (walk.from == walk.to) return term.data;
  T* arranged = call.Scratch<T>(dims);
  CopyStrided(sizeof(T), walk, term.data, arranged);
  return arranged;
}

// For each label, whether the output or a term from `later` on has it.
std::vector<bool> NeededLabels(const EinsumLoops& loops, size_t later) {
  std::vector<bool> needed(loops.sizes.size());
  for (int label = 0; label < std::ssize(needed); ++label) {
    needed[label] =
        label < loops.output_rank || std::any_of(
                                         loops.strides.begin() + later, loops.strides.end(),
                                         [&](const Dims& strides) { return strides[label] != 0; });
  }
  return needed;
}

// Multiplies two terms, and sums over each label that is not `needed`.
template <typename T>
Term<T> Contract(Call& call, const EinsumLoops& loops, const std::vector<bool>& needed,
                 const Term<T>& a, const Term<T>& b) {
  Dims batch;
  Dims rows;
  Dims columns;
  Dims summed;
  for (int label = 0; label < std::ssize(loops.sizes); ++label) {
    const bool in_a = a.strides[label] != 0;
    const bool in_b = b.strides[label] != 0;
    if (loops.sizes[label] == 1 || (!in_a && !in_b)) continue;
    (!needed[label] ? summed : in_a && in_b ? batch : in_a ? rows : columns).push_back(label);
  }
  const auto count = [&](const Dims& labels) { return Product(Permuted(loops.sizes, labels)); };
  const T* left = Arrange(call, a, loops.sizes, Joined(batch, rows, summed));
  const T* right = Arrange(call, b, loops.sizes, Joined(batch, summed, columns));
  const Dims labels = Joined(batch, rows, columns);
  const Dims dims = Permuted(loops.sizes, labels);
  T* product = call.Scratch<T>(dims);
  const GemmShape shape{count(rows), count(columns), count(summed)};
  ForEachProduct(count(batch), shape, [&](int64_t i) {
    Gemm(shape, left + i * shape.m * shape.k, right + i * shape.k * shape.n,
         product + i * shape.m * shape.n);
  });
  Term<T> result{product, Dims(loops.sizes.size(), 0)};
  const Dims strides = RowMajorStrides(dims);
  for (size_t axis = 0; axis < labels.size(); ++axis) result.strides[labels[axis]] = strides[axis];
  return result;
}

// Sums `term` over the labels that are its alone: neither `needed` nor among the `other` strides.
template <typename T>
Term<T> SumAlone(Call& call, const EinsumLoops& loops, std::vector<bool> needed,
                 const Term<T>& term, const Dims& other) {
  bool sums = false;
  for (size_t label = 0; label < needed.size(); ++label) {
    needed[label] = needed[label] || other[label] != 0;
    sums = sums || (!needed[label] && term.strides[label] != 0);
  }
  const T one = 1;
  return sums ? Contract<T>(call, loops, needed, term, {&one, Dims(needed.size(), 0)}) : term;
}

template <typename T>
void Evaluate(Call& call, const EinsumLoops& loops) {
  const Dims none(loops.sizes.size(), 0);
  Term<T> term =
      SumAlone<T>(call, loops, NeededLabels(loops, 1), {call.Read<T>(0), loops.strides[0]}, none);
  for (size_t i = 1; i < loops.strides.size(); ++i) {
    const std::vector<bool> needed = NeededLabels(loops, i + 1);
    const Term<T> next{call.Read<T>(i), loops.strides[i]};
    term = Contract(call, loops, needed, term, SumAlone(call, loops, needed, next, term.strides));
  }
  const Dims& dims = call.output().dims();
  term.strides.resize(dims.size());
  CopyStrided(sizeof(T), {dims, term.strides, RowMajorStrides(dims)}, term.data, call.Write<T>());
}

absl::Status RunEinsum(Call& call) {
  ASSIGN_OR_RETURN(const EinsumLoops loops, ReadEinsumLoops(call.context()));
  if (std::ranges::find(loops.sizes, 0) != loops.sizes.end()) {
    Fill(call.WriteCells(), nullptr);
  } else {
    WithNumber(call.input(0).dtype(), [&]<typename T>(T) { Evaluate<T>(call, loops); });
  }
  return absl::OkStatus();
}

constexpr Operator kEinsumOperators[] = {{"Einsum", RunEinsum, kNumbers | kVariadic}};

}  // namespace

Operators EinsumOperators() { return kEinsumOperators; }

}  // namespace onnxopt::cpu
