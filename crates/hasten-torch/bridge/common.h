// What every part of the bridge shares. `ffi.rs` declares the other side of each type and entry point.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>
#include <torch/version.h>

#include <cstdint>
#include <new>
#include <string>
#include <vector>

#define HASTEN_API extern "C" __attribute__((visibility("default")))

#define TORCH_AT_LEAST(major, minor) (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace hasten {

enum Status : int32_t { kOk = 0, kFailed = 1, kOutOfMemory = 2 };

struct DeviceId {
  int8_t type;
  int8_t index;

  c10::Device get() const { return {static_cast<c10::DeviceType>(type), index}; }
};

struct MemoryStats {
  size_t allocated;
  size_t peak_allocated;
  size_t reserved;
};

// Each library is one translation unit, and has its own.
static thread_local std::string last_error;

HASTEN_API const char* hasten_last_error() { return last_error.c_str(); }

// No exception may unwind into Rust.
template <typename Body>
static Status guarded(Body&& body) noexcept {
  try {
    body();
    return kOk;
  } catch (const c10::OutOfMemoryError& error) {
    last_error = error.what_without_backtrace();
    return kOutOfMemory;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::bad_alloc&) {
    last_error = "the host has no memory left";
    return kOutOfMemory;
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "an exception of unknown type";
  }
  return kFailed;
}

// Rust holds a tensor as a pointer to a heap `at::Tensor`. Null stands for an undefined one.
inline at::Tensor* give(at::Tensor tensor) {
  return tensor.defined() ? new at::Tensor(std::move(tensor)) : nullptr;
}

// A kernel would read through the null pointer of a tensor whose memory has been swapped away.
inline const at::Tensor& present(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.has_storage() || tensor.storage().nbytes() > 0 || tensor.numel() == 0,
              "a sharded or offloaded parameter was used outside the run of its unit. Use it inside `Pass::around`, "
              "make it in the root unit, or ask for `Parameter::gather`.");
  return tensor;
}

inline std::vector<at::Tensor> borrow(const at::Tensor* const* tensors, size_t count) {
  std::vector<at::Tensor> list;
  list.reserve(count);
  for (size_t i = 0; i < count; ++i) list.push_back(*tensors[i]);
  return list;
}

}  // namespace hasten
