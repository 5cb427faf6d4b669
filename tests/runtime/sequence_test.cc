// Growth is measured in the bytes that a run allocates, since copying a list of items allocates.
#include <cstdlib>
#include <new>
#include <numeric>
#include <random>

#include "onnxopt/session.h"
#include "runtime/execute/item_list.h"
#include "tests/support/support.h"

namespace {

thread_local size_t allocated_bytes = 0;

}  // namespace

// Sanitizers bring their own, and check that they are used in pairs.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void* operator new(size_t size) {
  allocated_bytes += size;
  if (void* memory = std::malloc(size > 0 ? size : 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
#endif

namespace onnxopt {
namespace {

TEST(ItemListTest, AgreesWithAVectorAndLeavesItsCopiesAlone) {
  std::mt19937 random(1);
  std::vector<std::pair<ItemList, std::vector<int64_t>>> versions(1);
  for (int64_t step = 0; step < 600; ++step) {
    auto [list, numbers] = versions.back();
    if (numbers.empty() || random() % 3 != 0) {
      const auto position = static_cast<int64_t>(random() % (numbers.size() + 1));
      list = list.Inserted(position, Tensor::Of<int64_t>(DType::kInt64, {}, {step}));
      numbers.insert(numbers.begin() + position, step);
    } else {
      const auto position = static_cast<int64_t>(random() % numbers.size());
      list = list.Erased(position);
      numbers.erase(numbers.begin() + position);
    }
    versions.emplace_back(list, numbers);
  }
  for (const auto& [list, numbers] : versions) {
    std::vector<Datum> items;
    list.AppendTo(items);
    const ItemList rebuilt(items);
    ASSERT_EQ(list.size(), std::ssize(numbers));
    for (int64_t i = 0; i < list.size(); ++i) {
      ASSERT_EQ(*list[i].tensor.data<int64_t>(), numbers[i]);
      ASSERT_EQ(*rebuilt[i].tensor.data<int64_t>(), numbers[i]);
    }
  }
}

// Each graph turns x into a sequence of its elements and back.
constexpr const char* kGrowingSequences[] = {
    R"(g (int64[n] x) => (int64[?] y) {
      count = Size(x)
      none = SequenceEmpty<dtype = 7>()
      all = Loop<body = step (int64 i, bool go, seq(int64) s) => (bool again, seq(int64) t) {
        again = Identity(go)
        item = Gather(x, i)
        t = SequenceInsert(s, item)
      }>(count, "", none)
      y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    })",
    R"(g (int64[n] x) => (int64[?] y) <int64 zero = {0}> {
      count = Size(x)
      none = SequenceEmpty<dtype = 7>()
      all = Loop<body = step (int64 i, bool go, seq(int64) s) => (bool again, seq(int64) t) {
        again = Identity(go)
        length = SequenceLength(s)
        from_end = BitwiseNot(length)
        item = Gather(x, from_end)
        t = If<then_branch = front () => (seq(int64) u) { u = SequenceInsert(s, item, zero) },
               else_branch = never () => (seq(int64) v) { v = SequenceErase(s) }>(go)
      }>(count, "", none)
      y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    })",
    R"(g (int64[n] x) => (int64[?] y) {
      parts = SplitToSequence(x)
      all = SequenceMap<body = each (int64[1] a) => (int64[1] b) { b = Abs(a) }>(parts)
      y = ConcatFromSequence<axis = 0>(all)
    })",
};

TEST(SequenceSessionTest, TenTimesTheItemsTakeAboutTenTimesTheWork) {
  for (const char* device : {"cpu", "sim"}) {
    for (const char* graph : kGrowingSequences) {
      const auto session = Must(Session::Create(ModelFromGraph(graph), {.device = device}));
      const auto bytes_for = [&](int64_t count) {
        std::vector<int64_t> numbers(count);
        std::iota(numbers.begin(), numbers.end(), 0);
        const size_t before = allocated_bytes;
        const Tensor y =
            Must(session->Run({{"x", Tensor::Of(DType::kInt64, {count}, numbers)}}))[0].tensor;
        EXPECT_EQ(std::vector(y.data<int64_t>(), y.data<int64_t>() + y.size()), numbers);
        return allocated_bytes - before;
      };
      const size_t few = bytes_for(200);
      EXPECT_LE(bytes_for(2000), 15 * few) << device << "\n" << graph;
    }
  }
}

}  // namespace
}  // namespace onnxopt
