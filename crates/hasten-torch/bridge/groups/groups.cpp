// The store where a job's processes meet, and Gloo process groups. Collectives themselves are operators, which find a group by its name.
#define USE_C10D_GLOO
#define USE_DISTRIBUTED
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <iostream>

#include "../common.h"

namespace hasten {

struct Membership {
  const char* name;
  // Keeps this group's keys apart from those of other groups and earlier attempts.
  const char* prefix;
  // The network interface for Gloo, or else its address. With neither, it resolves the host's name.
  const char* interface;
  const char* address;
  int32_t rank;
  int32_t size;
  int64_t timeout_ms;
};

using Store = c10::intrusive_ptr<c10d::Store>;
using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// PyTorch 2.9's Gloo announces its peers on stdout, which belongs to the program's results.
struct StdoutToStderr {
  std::streambuf* const original = std::cout.rdbuf(std::cerr.rdbuf());
  ~StdoutToStderr() { std::cout.rdbuf(original); }
};

// `listener` is a socket that listens on the port, if this process serves the store, or else -1.
HASTEN_API Status hasten_store_open(const char* master, uint16_t port, int32_t listener, int64_t timeout_ms, Store** out) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = listener >= 0;
    options.waitWorkers = false;
    options.timeout = std::chrono::milliseconds(timeout_ms);
    // Before then, only the older server takes a socket that is already bound.
    options.useLibUV = TORCH_AT_LEAST(2, 9);
    if (options.isServer) options.masterListenFd = listener;
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(master, options));
  });
}

HASTEN_API Status hasten_store_add(Store* store, const char* key, int64_t amount, int64_t* sum) {
  return guarded([&] { *sum = (*store)->add(key, amount); });
}

HASTEN_API Status hasten_store_set(Store* store, const char* key, const uint8_t* value, size_t length) {
  return guarded([&] { (*store)->set(key, std::vector<uint8_t>(value, value + length)); });
}

// It never waits: a key that is not set has a length of 0. A longer value is cut to the room.
HASTEN_API Status hasten_store_get(Store* store, const char* key, uint8_t* value, size_t room, size_t* length) {
  return guarded([&] {
    const auto found = (*store)->check({key}) ? (*store)->get(key) : std::vector<uint8_t>();
    *length = std::min(found.size(), room);
    std::copy_n(found.begin(), *length, value);
  });
}

HASTEN_API Status hasten_group_join(Store* shared, const Membership* meeting, Group** out) {
  return guarded([&] {
    using Gloo = c10d::ProcessGroupGloo;
    const StdoutToStderr redirection;
    const std::chrono::milliseconds timeout(meeting->timeout_ms);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(meeting->prefix, *shared);
    auto options = Gloo::Options::create(timeout);
    // Each worker stores its last operation's name in one string, with no lock. Two of them can corrupt the heap.
    options->threads = 1;
    options->devices.push_back(meeting->interface ? Gloo::createDeviceForInterface(meeting->interface)
                               : meeting->address ? Gloo::createDeviceForHostname(meeting->address)
                                                  : Gloo::createDefaultDevice());
    const c10::intrusive_ptr<c10d::Backend> gloo = c10::make_intrusive<Gloo>(store, meeting->rank, meeting->size, options);
    auto group = c10::make_intrusive<c10d::ProcessGroup>(store, meeting->rank, meeting->size);
    group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
    group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::BackendType::GLOO, gloo);
    c10d::register_process_group(meeting->name, group);
    *out = new Group(std::move(group));
  });
}

// c10d has no operator for these that takes a group's name. `wait_tensor` waits for them as for its own.
HASTEN_API Status hasten_group_transfer(const char* name, const at::Tensor* tensor, int32_t peer, bool sends) {
  return guarded([&] {
    const auto group = c10d::resolve_process_group(name);
    std::vector<at::Tensor> tensors{present(*tensor)};
    const int tag = 0;
    c10d::register_work(*tensor, sends ? group->send(tensors, peer, tag) : group->recv(tensors, peer, tag));
  });
}

HASTEN_API Status hasten_group_leave(const char* name, Group* group) {
  return guarded([&] {
    const std::unique_ptr<Group> owned(group);
    c10d::unregister_process_group(name);
  });
}

}  // namespace hasten
