#include "runtime/device/caching_allocator.h"

#include "runtime/device/streams.h"
#include "runtime/sim/sim_device.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Seed 0 runs nothing until the host waits, so every event stays pending.
class CachingAllocatorTest : public testing::Test {
 protected:
  std::shared_ptr<CachingAllocator> Make(std::optional<int64_t> cap = std::nullopt) {
    return std::make_shared<CachingAllocator>(device_, Space::kGpu, cap);
  }
  StreamHandle Stream(int index) { return streams_->handle(index); }

  std::shared_ptr<Device> device_ = MakeSimDevice({});
  std::unique_ptr<Streams> streams_ = Must(Streams::Create(device_, {0, 0}));
};

TEST_F(CachingAllocatorTest, ReusesAtOnceOnTheSameStream) {
  const auto allocator = Make();
  const void* first = Must(allocator->Allocate(1000, Stream(0)))->data();
  EXPECT_EQ(Must(allocator->Allocate(900, Stream(0)))->data(), first);
}

TEST_F(CachingAllocatorTest, AnotherStreamGetsABlockOnlyAfterItsEvent) {
  const auto allocator = Make();
  const void* first = Must(allocator->Allocate(2 * kMiB, Stream(0)))->data();
  const auto early = Must(allocator->Allocate(2 * kMiB, Stream(1)));
  EXPECT_NE(early->data(), first);
  ASSERT_OK(streams_->Drain());
  EXPECT_EQ(Must(allocator->Allocate(2 * kMiB, Stream(1)))->data(), first);
}

TEST_F(CachingAllocatorTest, ABlockThatTwoStreamsUsedWaitsForBoth) {
  const auto allocator = Make();
  auto lease = Must(allocator->Allocate(2 * kMiB, Stream(0)));
  lease->UseOn(Stream(1));
  const void* first = std::exchange(lease, nullptr)->data();
  ASSERT_OK(streams_->Order(0, kHostStream));
  EXPECT_NE(Must(allocator->Allocate(2 * kMiB, Stream(0)))->data(), first);
}

TEST_F(CachingAllocatorTest, SplitsASegmentAndMergesItAgain) {
  const auto allocator = Make();
  std::vector<std::shared_ptr<CachingAllocator::Lease>> quarters(4);
  for (auto& quarter : quarters) quarter = Must(allocator->Allocate(kMiB / 2, nullptr));
  EXPECT_EQ(allocator->stats().leased_bytes, 2 * kMiB);
  for (const int index : {1, 3, 0, 2}) quarters[index] = nullptr;
  ASSERT_OK(allocator->Allocate(2 * kMiB, nullptr));
  EXPECT_EQ(allocator->stats().device_allocations, 1);
  EXPECT_EQ(allocator->stats().leased_bytes, 0);
}

TEST_F(CachingAllocatorTest, ReleasesItsCacheAndRetriesAtTheCap) {
  const auto allocator = Make(8 * kMiB);
  ASSERT_OK(allocator->Allocate(3 * kMiB, Stream(0)));
  ASSERT_OK(allocator->Allocate(4 * kMiB, Stream(0)));
  const auto whole = Must(allocator->Allocate(8 * kMiB, Stream(1)));
  EXPECT_EQ(allocator->stats().retries, 1);
  EXPECT_ERROR(allocator->Allocate(1, Stream(1)), "a limit of 8.0 MiB");
  EXPECT_EQ(allocator->stats().reserved_bytes, 8 * kMiB);
}

TEST_F(CachingAllocatorTest, AGrowingTensorDoesNotPileUpSegments) {
  const auto allocator = Make();
  for (int64_t bytes = kMiB; bytes <= 64 * kMiB; bytes += kMiB / 4) {
    ASSERT_OK(allocator->Allocate(bytes, nullptr));
  }
  EXPECT_LE(allocator->stats().reserved_bytes, 6 * 64 * kMiB);
}

}  // namespace
}  // namespace onnxopt
