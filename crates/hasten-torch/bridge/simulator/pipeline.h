// A device whose operators are launched later, by other threads. Nothing here runs late: it only finds what would go
// wrong if it did.
#pragma once

#include <map>
#include <mutex>

#include "profile.h"

namespace hasten::simulator {

class Pipeline {
 public:
  static Pipeline& get() {
    static auto* pipeline = new Pipeline;
    return *pipeline;
  }

  // A queued operator holds the storage, and looks for its memory only when it is launched.
  void queue(const c10::Storage& storage) {
    if (!profile.launches_late) return;
    std::scoped_lock lock(mutex_);
    queued_.insert_or_assign(storage.unsafeGetStorageImpl(), Use{storage.getWeakStorageImpl(), storage.data()});
  }

  void check(const c10::Storage& storage) {
    if (!profile.launches_late) return;
    std::scoped_lock lock(mutex_);
    const auto found = queued_.find(storage.unsafeGetStorageImpl());
    if (found != queued_.end()) found->second.check();
  }

  // The first error is kept for whoever waits next.
  void fail_later(std::string message) {
    std::scoped_lock lock(mutex_);
    if (error_.empty()) error_ = std::move(message);
  }

  void join() {
    std::scoped_lock lock(mutex_);
    const auto error = std::exchange(error_, {});
    for (const auto& [_, use] : std::exchange(queued_, {})) use.check();
    TORCH_CHECK(error.empty(), error);
  }

 private:
  struct Use {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* data;

    void check() const {
      const auto alive = storage.lock();
      TORCH_CHECK(!alive || alive->data() == data, "a tensor's memory was swapped while an operator on it was still queued");
    }
  };

  std::mutex mutex_;
  std::map<const c10::StorageImpl*, Use> queued_;
  std::string error_;
};

}  // namespace hasten::simulator
