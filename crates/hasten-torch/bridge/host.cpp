// What kernels written in Rust need: a host tensor's memory, and libtorch's threads.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include <map>

#include "common.h"

namespace hasten {

// In decoding, the way through the dispatcher would cost more than many a kernel.
HASTEN_API Status hasten_tensor_host_empty(const int64_t* sizes, size_t dimensions, int8_t dtype, at::Tensor** out) {
  return guarded([&] { *out = give(at::detail::empty_cpu({sizes, dimensions}, static_cast<at::ScalarType>(dtype))); });
}

HASTEN_API bool hasten_tensor_is_contiguous(const at::Tensor* tensor) { return tensor->is_contiguous(); }

HASTEN_API uint32_t hasten_tensor_version(const at::Tensor* tensor) {
  return tensor->is_inference() ? 0 : tensor->_version();
}

// The checks here are what make Rust's slices of this memory safe.
HASTEN_API Status hasten_tensor_host_memory(const at::Tensor* tensor, bool writes, void** data, size_t* bytes) {
  return guarded([&] {
    TORCH_CHECK(tensor->is_cpu() && tensor->is_contiguous(), "the tensor is not contiguous in host memory");
    *bytes = present(*tensor).nbytes();
    *data = writes ? tensor->mutable_data_ptr() : const_cast<void*>(tensor->const_data_ptr());
  });
}

// `at::parallel_for` is a template, and would need this compiler to have libtorch's OpenMP. An iterator's loop is
// compiled into libtorch, so one over `count` elements runs on its pool, whichever that is.
HASTEN_API Status hasten_on_threads(size_t count, void (*work)(const void*), const void* state) {
  return guarded([&] {
    // Building one takes as long as a small kernel. It is never destroyed, because libtorch may be gone by then.
    static thread_local auto* iterators = new std::map<size_t, at::TensorIterator>;
    if (!iterators->contains(count)) {
      const at::Tensor places = at::detail::empty_cpu({static_cast<int64_t>(count)}, at::kByte);
      iterators->emplace(count, at::TensorIteratorConfig().add_owned_const_input(places).build());
    }
    iterators->at(count).for_each([&](char**, const int64_t*, int64_t, int64_t) { work(state); }, /*grain_size=*/1);
  });
}

}  // namespace hasten
