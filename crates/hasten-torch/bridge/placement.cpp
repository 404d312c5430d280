// Tensors over memory that Rust owns, and copies to an accelerator that do not wait for its other work.
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <memory>

#include "common.h"

namespace hasten {

// `release` is called once, also on failure.
HASTEN_API Status hasten_tensor_over(const void* data, int64_t bytes, void* owner, void (*release)(void*), at::Tensor** out) {
  return guarded([&] {
    const std::shared_ptr<void> held(owner, release);
    *out = give(at::from_blob(const_cast<void*>(data), {bytes}, [held](void*) {}, at::TensorOptions(at::kByte)));
  });
}

// None on a device that has only its one queue.
static std::optional<c10::Stream> side_stream(c10::Device device) {
  static thread_local std::map<c10::DeviceIndex, std::optional<c10::Stream>> streams;
  const auto [found, is_new] = streams.try_emplace(device.index());
  try {
    if (is_new) found->second = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
  } catch (const c10::Error&) {
  }
  return found->second;
}

// Work that is already queued may still use the memory that a new tensor was given.
HASTEN_API Status hasten_tensor_expect_copy(const at::Tensor* tensor) {
  return guarded([&] {
    const auto side = side_stream(tensor->device());
    if (!side) return;
    c10::Event queued(tensor->device().type());
    queued.record(c10::impl::VirtualGuardImpl(tensor->device().type()).getStream(tensor->device()));
    queued.block(*side);
  });
}

// It returns when the copy is whole, so the usual stream need not wait for anything.
HASTEN_API Status hasten_tensor_copy_aside(const at::Tensor* tensor, const at::Tensor* source) {
  return guarded([&] {
    const c10::OptionalStreamGuard guard(side_stream(tensor->device()));
    tensor->copy_(*source);
  });
}

}  // namespace hasten
