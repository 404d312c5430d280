// What kernels written in Rust need: a host tensor's memory, and libtorch's threads.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include "common.h"

namespace hasten {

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
    const at::Tensor places = at::detail::empty_cpu({static_cast<int64_t>(count)}, at::kByte);
    auto iterator = at::TensorIteratorConfig().set_check_mem_overlap(false).add_const_input(places).build();
    iterator.for_each([&](char**, const int64_t*, int64_t, int64_t) { work(state); }, /*grain_size=*/1);
  });
}

}  // namespace hasten
