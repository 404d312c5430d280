// A caching allocator for host tensors.
//
// malloc hands each large block back to the kernel, so every step would fault its activations in again, page by
// page. This keeps them: best fit within large mapped segments, with free neighbours merged, because packed
// batches never repeat a size.
#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "common.h"

namespace hasten {

class BlockPool {
 public:
  // Smaller blocks would fragment the segments.
  static constexpr size_t kSmallest = 32 << 10;

  char* take(size_t bytes) {
    const size_t size = round_up(bytes, kAlignment);
    std::scoped_lock lock(mutex_);
    auto fit = best_fit(size);
    if (fit == free_.end()) fit = map_segment(size);
    const auto [available, start] = *fit;
    free_.erase(fit);
    Block& block = blocks_.at(start);
    if (available > size) add_free(start + size, available - size, block.segment);
    block = {size, block.segment, false};
    char*& used_end = segments_.at(block.segment).used_end;
    used_end = std::max(used_end, start + size);
    stats_.allocated += size;
    stats_.peak_allocated = std::max(stats_.peak_allocated, stats_.allocated);
    return start;
  }

  // False for an address that this pool did not hand out.
  bool put_back(char* start) {
    std::scoped_lock lock(mutex_);
    auto found = blocks_.find(start);
    if (found == blocks_.end()) return false;
    size_t size = found->second.size;
    char* const segment = found->second.segment;
    stats_.allocated -= size;
    const auto absorb = [&](auto neighbour) {
      if (!neighbour->second.free || neighbour->second.segment != segment) return;
      start = std::min(start, neighbour->first);
      size += neighbour->second.size;
      free_.erase({neighbour->second.size, neighbour->first});
      blocks_.erase(neighbour);
    };
    if (std::next(found) != blocks_.end()) absorb(std::next(found));
    if (found != blocks_.begin()) absorb(std::prev(found));
    blocks_.erase(found);
    add_free(start, size, segment);
    return true;
  }

  void empty_cache() {
    std::scoped_lock lock(mutex_);
    release_free_memory();
  }

  MemoryStats stats(bool reset_peak) {
    std::scoped_lock lock(mutex_);
    if (reset_peak) stats_.peak_allocated = stats_.allocated;
    return stats_;
  }

 private:
  struct Block {
    size_t size;
    char* segment;
    bool free;
  };
  struct Segment {
    size_t size;
    // No page from here on is resident. Those before it are taken to be.
    char* used_end;
  };
  using FreeList = std::set<std::pair<size_t, char*>>;

  static constexpr size_t kAlignment = 256;
  static constexpr size_t kHugePage = 2 << 20;
  // Pages of a segment that were never touched cost nothing.
  static constexpr size_t kSegment = 512 << 20;

  static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

  FreeList::iterator add_free(char* start, size_t size, char* segment) {
    blocks_[start] = {size, segment, true};
    return free_.insert({size, start}).first;
  }

  // The smallest block that needs no new pages, or else the one that needs the fewest.
  FreeList::iterator best_fit(size_t size) {
    auto best = free_.end();
    ptrdiff_t fewest_new_bytes = PTRDIFF_MAX;
    for (auto fit = free_.lower_bound({size, nullptr}); fit != free_.end() && fewest_new_bytes > 0; ++fit) {
      char* const start = fit->second;
      const ptrdiff_t new_bytes = start + size - segments_.at(blocks_.at(start).segment).used_end;
      if (new_bytes < fewest_new_bytes) {
        best = fit;
        fewest_new_bytes = new_bytes;
      }
    }
    return best;
  }

  FreeList::iterator map_segment(size_t needed) {
    const auto map = [](size_t size) { return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0); };
    // Whole segments that are idle were too small for this request; keeping them would only raise the peak.
    unmap_idle_segments();
    size_t size = std::max(round_up(needed, kHugePage), kSegment);
    void* start = map(size);
    if (start == MAP_FAILED) start = map(size = round_up(needed, kHugePage));
    TORCH_CHECK_WITH(OutOfMemoryError, start != MAP_FAILED, "cannot allocate ", needed, " bytes of host memory");
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);
#endif
    segments_[static_cast<char*>(start)] = {size, static_cast<char*>(start)};
    stats_.reserved += size;
    return add_free(static_cast<char*>(start), size, static_cast<char*>(start));
  }

  void unmap_idle_segments() {
    std::erase_if(segments_, [&](const auto& segment) {
      char* const start = segment.first;
      const size_t size = segment.second.size;
      if (free_.erase({size, start}) == 0) return false;
      blocks_.erase(start);
      munmap(start, size);
      stats_.reserved -= size;
      return true;
    });
  }

  void release_free_memory() {
    unmap_idle_segments();
    for (const auto& [size, start] : free_) {
      const size_t first = round_up(reinterpret_cast<size_t>(start), kHugePage);
      const size_t last = (reinterpret_cast<size_t>(start) + size) / kHugePage * kHugePage;
      if (first >= last) continue;
      madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
      char*& used_end = segments_.at(blocks_.at(start).segment).used_end;
      if (used_end <= start + size) used_end = std::min(used_end, reinterpret_cast<char*>(first));
    }
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<char*, Segment> segments_;
  FreeList free_;
  MemoryStats stats_{};
};

// Never destroyed: tensors may be freed after static destructors have run.
static BlockPool& pool() {
  static auto* instance = new BlockPool;
  return *instance;
}

// A few freed small blocks of each size. Decoding takes a thousand for each token, and aligned ones are slow in malloc.
class SmallBlocks {
 public:
  char* take(size_t bytes) {
    const size_t size_class = (bytes - 1) / kStep;
    {
      std::scoped_lock lock(mutex_);
      if (auto& shelf = shelves_[size_class]; shelf.count > 0) return shelf.blocks[--shelf.count];
    }
    void* header = nullptr;
    if (posix_memalign(&header, kHeader, kHeader + (size_class + 1) * kStep) != 0) throw std::bad_alloc();
    *static_cast<size_t*>(header) = size_class;
    return static_cast<char*>(header) + kHeader;
  }

  void put_back(char* start) {
    std::scoped_lock lock(mutex_);
    auto& shelf = shelves_[*reinterpret_cast<size_t*>(start - kHeader)];
    if (shelf.count == shelf.blocks.size()) return std::free(start - kHeader);
    shelf.blocks[shelf.count++] = start;
  }

 private:
  static constexpr size_t kHeader = 64, kStep = 256;
  struct Shelf {
    std::array<char*, 6> blocks;
    size_t count;
  };

  std::mutex mutex_;
  std::array<Shelf, BlockPool::kSmallest / kStep> shelves_{};
};

static SmallBlocks& small_blocks() {
  static auto* instance = new SmallBlocks;
  return *instance;
}

struct HostAllocator final : c10::Allocator {
  static void release(void* data) {
    if (data && !pool().put_back(static_cast<char*>(data))) small_blocks().put_back(static_cast<char*>(data));
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes >= BlockPool::kSmallest) {
      data = pool().take(bytes);
    } else if (bytes > 0) {
      data = small_blocks().take(bytes);
    }
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

HASTEN_API void hasten_host_install_allocator() {
  c10::SetCPUAllocator(new HostAllocator, 1);
#ifdef __GLIBC__
  // Each request of 1 KiB or more would merge all the fast bins, which is a fiftieth of a step of decoding.
  mallopt(M_MXFAST, 0);
#endif
}

// For a Python program, which keeps malloc. Once a large block has been freed, glibc serves the next ones from its heap,
// where small live ones pin them. Setting the threshold, to its own default, stops that.
HASTEN_API void hasten_host_unmap_freed_blocks() {
#ifdef __GLIBC__
  if (!std::getenv("MALLOC_MMAP_THRESHOLD_")) mallopt(M_MMAP_THRESHOLD, 128 << 10);
#endif
}

// Also for a Python program. glibc raises both thresholds as it sees large blocks freed, and these are where that ends.
HASTEN_API void hasten_host_keep_freed_blocks() {
#ifdef __GLIBC__
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") || std::getenv("MALLOC_TRIM_THRESHOLD_")) return;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
#endif
}

HASTEN_API void hasten_host_memory(bool reset_peak, MemoryStats* out) { *out = pool().stats(reset_peak); }

HASTEN_API void hasten_host_empty_cache() { pool().empty_cache(); }

}  // namespace hasten
