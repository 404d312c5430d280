// Lends one call's arguments to a host kernel as aliases of the same memory, and maps the results back. So views,
// in-place and out= operators, resize_ and set_ need no kernels of their own.
#pragma once

#include "memory.h"

namespace hasten::simulator {

class Loan {
 public:
  ~Loan() {
    for (const auto& pair : storages_) Pipeline::get().queue(pair.device);
  }

  c10::Storage lend(const c10::Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.device.is_alias_of(storage)) return pair.host;
    }
    Pipeline::get().check(storage);
    c10::Storage host({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), at::kCPU), c10::GetCPUAllocator(), true);
    return storages_.emplace_back(Pair<c10::Storage>{storage, host}).host;
  }

  at::Tensor lend(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.is_cpu()) return tensor;
    for (const auto& pair : tensors_) {
      if (pair.device.is_same(tensor)) return pair.host;
    }
    const auto host = alias(tensor, lend(tensor.storage()), c10::DispatchKey::CPU);
    return tensors_.emplace_back(Pair<at::Tensor>{tensor, host}).host;
  }

  at::Tensor take_back(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (const auto& pair : tensors_) {
      if (pair.host.is_same(tensor)) return pair.device;
    }
    check_type(tensor.scalar_type());
    return alias(tensor, take_back(tensor.storage()), device_key);
  }

  // Carries over what the kernel resized or pointed elsewhere.
  void settle() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(Ledger::get().adopt(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      const auto storage = take_back(host.storage());
      if (!storage.is_alias_of(device.storage())) device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      const bool moved = device.sizes() != host.sizes() || device.strides() != host.strides() ||
                         device.storage_offset() != host.storage_offset();
      if (moved) copy_layout(device, host);
    }
  }

 private:
  template <class T>
  struct Pair {
    T device, host;
  };

  static void copy_layout(const at::Tensor& to, const at::Tensor& from) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }

  static at::Tensor alias(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    copy_layout(tensor, like);
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  c10::Storage take_back(const c10::Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(storage)) return pair.device;
    }
    c10::Storage device({}, storage.nbytes(), Ledger::get().adopt(storage), allocator(), true);
    return storages_.emplace_back(Pair<c10::Storage>{device, storage}).device;
  }

  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;
};

}  // namespace hasten::simulator
