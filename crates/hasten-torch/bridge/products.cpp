// 16-bit products on a device that has no instructions for them, where PyTorch's own are many times slower than
// 32-bit ones. The operands are widened, which loses nothing, and the result is rounded as the native kernel's is.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>

#include "common.h"

namespace hasten {

// For each type of device, a bit for each scalar type.
static std::atomic<uint64_t> widened_types[c10::COMPILE_TIME_MAX_DEVICE_TYPES];

// Attention keeps these in 32 bits whatever its operands are.
static bool has_own_type(const c10::Argument& formal) {
  return formal.name() == "logsumexp" || formal.name() == "attn_mask";
}

// The type of the operands, if it is to be widened. Operands of mixed types are left for the kernel to refuse.
static std::optional<at::ScalarType> narrow_type(const c10::FunctionSchema& schema, const c10::IValue* arguments) {
  const auto& first = arguments[0].toTensor();
  const auto type = first.scalar_type();
  if (!(widened_types[static_cast<int>(first.device().type())] >> static_cast<int>(type) & 1)) return {};
  for (size_t i = 1; i < schema.arguments().size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined() || has_own_type(schema.arguments()[i])) continue;
    if (arguments[i].toTensor().scalar_type() != type) return {};
  }
  return type;
}

static void widen_product(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const auto& schema = op.schema();
  const size_t base = stack->size() - schema.arguments().size();
  const auto narrow = narrow_type(schema, &(*stack)[base]);
  if (!narrow) return op.redispatchBoxed(keys, stack);

  const at::Tensor first = (*stack)[base].toTensor();
  for (size_t i = base; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (value.isTensor() && value.toTensor().defined()) value = value.toTensor().to(at::kFloat);
  }
  op.redispatchBoxed(keys, stack);
  for (size_t i = base; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (!value.toTensor().defined() || has_own_type(schema.returns()[i - base])) continue;
    value = schema.is_mutable() ? first.copy_(value.toTensor()) : value.toTensor().to(*narrow);
  }
}

// The key lies below autograd, so a backward pass's products are widened too and only 16-bit tensors are saved.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  for (const char* name : {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "convolution", "convolution_backward",
                           "_scaled_dot_product_flash_attention_for_cpu",
                           "_scaled_dot_product_flash_attention_for_cpu_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<widen_product>());
  }
}

HASTEN_API void hasten_upcast_matmuls(DeviceId device, int8_t dtype) { widened_types[device.type] |= uint64_t{1} << dtype; }

HASTEN_API bool hasten_upcasts_matmuls(DeviceId device, int8_t dtype) { return widened_types[device.type] >> dtype & 1; }

}  // namespace hasten
