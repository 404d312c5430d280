// The simulated device's memory: the host's, under a cap.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <mutex>

#include "pipeline.h"

namespace hasten::simulator {

class Ledger {
 public:
  struct Usage {
    size_t current = 0;
    size_t peak = 0;
  };

  // Never destroyed: tensors may be freed after static destructors have run.
  static Ledger& get() {
    static auto* ledger = new Ledger;
    return *ledger;
  }

  // Labels host memory as the current device's.
  c10::DataPtr adopt(c10::Storage host) {
    const size_t bytes = host.nbytes();
    std::scoped_lock lock(mutex_);
    check_room(bytes);
    auto& usage = usage_[current_index];
    usage.current += bytes;
    usage.peak = std::max(usage.peak, usage.current);
    highest_ = std::max(highest_, usage.current);
    void* data = host.mutable_data();
    return {data, new Block{std::move(host), bytes, current_index}, release, {device_type(), current_index}};
  }

  c10::DataPtr allocate(size_t bytes) {
    {
      std::scoped_lock lock(mutex_);
      check_room(bytes);
    }
    c10::Storage host({}, bytes, c10::GetCPUAllocator(), false);
    // Every float type reads this as NaN, so a program that relies on fresh memory being zero fails.
    if (bytes > 0) std::memset(host.mutable_data(), 0xff, bytes);
    return adopt(std::move(host));
  }

  Usage usage(c10::DeviceIndex index, bool reset_peak) {
    std::scoped_lock lock(mutex_);
    auto& usage = usage_[resolve(index)];
    if (reset_peak) usage.peak = usage.current;
    return usage;
  }

  size_t highest() {
    std::scoped_lock lock(mutex_);
    return highest_;
  }

 private:
  struct Block {
    c10::Storage host;
    size_t bytes;
    c10::DeviceIndex index;
  };

  void check_room(size_t bytes) const {
    const size_t free = profile.capacity - std::min(profile.capacity, usage_[current_index].current);
    if (bytes <= free && bytes <= profile.largest_allocation) return;
    const auto words = c10::str("tried to allocate ", bytes, " bytes on the simulated device, where ", free, " of ",
                                profile.capacity, " are free");
    // Such a device finds memory for a tensor only when an operator on it is launched.
    if (profile.launches_late && bytes <= profile.capacity) return Pipeline::get().fail_later(c10::str(profile.out_of_memory_text, ": ", words));
    TORCH_CHECK(!profile.out_of_memory_text, profile.out_of_memory_text, ": ", words);
    TORCH_CHECK_WITH(OutOfMemoryError, false, words);
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::scoped_lock lock(get().mutex_);
    get().usage_[block->index].current -= block->bytes;
  }

  std::mutex mutex_;
  Usage usage_[kMostDevices];
  size_t highest_ = 0;
};

template <class Interface>
struct Allocates : Interface {
  c10::DataPtr allocate(size_t bytes) override { return Ledger::get().allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { this->default_copy_data(to, from, bytes); }
};

#if TORCH_AT_LEAST(2, 9)
struct AllocatorWithStatistics final : Allocates<c10::DeviceAllocator> {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override { Ledger::get().usage(index, true); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const auto usage = Ledger::get().usage(index, false);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = usage.current;
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = usage.peak;
    return stats;
  }

#if TORCH_AT_LEAST(2, 10)
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    TORCH_CHECK(!profile.free_memory_error, profile.free_memory_error);
    return {profile.capacity - Ledger::get().usage(index, false).current, profile.capacity};
  }
#endif
};
#endif

inline c10::Allocator* allocator() {
  static c10::Allocator* instance = []() -> c10::Allocator* {
#if TORCH_AT_LEAST(2, 9)
    if (!profile.out_of_memory_text) return new AllocatorWithStatistics;
#endif
    return new Allocates<c10::Allocator>;
  }();
  return instance;
}

}  // namespace hasten::simulator
