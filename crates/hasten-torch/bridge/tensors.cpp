// What a tensor is, as opposed to what can be computed from it.
#include "common.h"

namespace hasten {

struct TensorInfo {
  const int64_t* sizes;
  size_t dimensions;
  int8_t dtype;
  DeviceId device;
  bool requires_grad;
};

HASTEN_API at::Tensor* hasten_tensor_clone(const at::Tensor* tensor) { return new at::Tensor(*tensor); }

// Python and the bridge pass a tensor by the address of its implementation, so neither links the other's library.
HASTEN_API at::Tensor* hasten_tensor_share(c10::TensorImpl* address) {
  return new at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(address));
}

HASTEN_API c10::TensorImpl* hasten_tensor_address(const at::Tensor* tensor) { return tensor->unsafeGetTensorImpl(); }

HASTEN_API void hasten_tensor_free(at::Tensor* tensor) { delete tensor; }

HASTEN_API void hasten_tensor_info(const at::Tensor* tensor, TensorInfo* out) {
  const auto sizes = tensor->sizes();
  const DeviceId device{static_cast<int8_t>(tensor->device().type()), tensor->device().index()};
  *out = {sizes.data(), sizes.size(), static_cast<int8_t>(tensor->scalar_type()), device, tensor->requires_grad()};
}

// The checks here are what make Rust's copies through this pointer safe.
HASTEN_API Status hasten_tensor_host_data(const at::Tensor* tensor, size_t bytes, void** out) {
  return guarded([&] {
    TORCH_CHECK(tensor->is_cpu() && tensor->is_contiguous(), "the tensor is not contiguous in host memory");
    TORCH_CHECK(tensor->nbytes() == bytes, "a ", tensor->scalar_type(), " tensor of shape ", tensor->sizes(), " holds ",
                tensor->nbytes(), " bytes, not ", bytes);
    *out = tensor->data_ptr();
  });
}

// Null for a tensor that has none, such as a sparse one.
HASTEN_API const int64_t* hasten_tensor_strides(const at::Tensor* tensor) {
  return tensor->layout() == at::kStrided ? tensor->strides().data() : nullptr;
}

// The address of the first element, on whichever device it is.
HASTEN_API Status hasten_tensor_memory(const at::Tensor* tensor, bool writes, void** out) {
  return guarded([&] { *out = writes ? present(*tensor).mutable_data_ptr() : const_cast<void*>(present(*tensor).const_data_ptr()); });
}

// Python has this only in PyTorch's builds for one vendor.
HASTEN_API Status hasten_tensor_forbid_reading(const at::Tensor* tensor, const char* error, size_t length) {
  return guarded([&] {
    tensor->storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::string(error, length));
  });
}

// Every view of either tensor follows, those that a graph has saved too, and no version changes.
HASTEN_API Status hasten_tensor_swap_memory(const at::Tensor* first, const at::Tensor* second) {
  return guarded([&] {
    const auto &one = first->storage(), &other = second->storage();
    TORCH_CHECK(one.device() == other.device(), "the tensors are on different devices");
    const size_t bytes = one.nbytes(), other_bytes = other.nbytes();
    TORCH_CHECK(bytes == other_bytes || bytes == 0 || other_bytes == 0, "one must be empty, or both of one size");
    std::swap(one.mutable_data_ptr(), other.mutable_data_ptr());
    one.set_nbytes(other_bytes);
    other.set_nbytes(bytes);
  });
}

}  // namespace hasten
