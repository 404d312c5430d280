// The operators that the fallback alone would get wrong, or would be too lenient about.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <sstream>

#include "optional.h"

// ATen/autocast_mode.h would double the compile time.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
}

namespace hasten::simulator {

inline Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> type, optional<at::Layout>, optional<at::Device> device,
                    optional<bool>, optional<at::MemoryFormat> format) {
  check_type(c10::dtype_or_default(type));
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, allocator(), c10::DispatchKeySet(device_key), c10::dtype_or_default(type), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> type,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  check_type(c10::dtype_or_default(type));
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, allocator(), c10::DispatchKeySet(device_key),
                                           c10::dtype_or_default(type));
}

inline void wait() {
  Tally::get().count_wait();
  Pipeline::get().join();
}

// The one operator whose arguments may be on different devices.
inline void copy(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = Arguments(*stack).slice(stack->size() - 3);
  const Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  Tally::get().count_call(op, arguments);
  if (from.is_cpu() && !arguments[2].toBool()) Tally::get().count_blocking_upload();
  const auto work = [=] {
    Loan loan;
    loan.lend(to).copy_(loan.lend(from));
  };
  if (to.device() != from.device()) Capture::refuse("a copy between devices");
  if (Capture::current) {
    Capture::current->before_write(to);
    Capture::current->record(work);
  }
  work();
  if (to.is_cpu()) wait();
  torch::jit::drop(*stack, 2);
}

inline void read_scalar(const c10::OperatorHandle& op, Stack* stack) {
  fallback(op, stack);
  wait();
}

// With the demands of the vendors' kernels, which the host's does not make.
inline Tensor scaled_product(const Tensor& left, const Tensor& right, const Tensor& left_scale, const Tensor& right_scale,
                             const optional<Tensor>& bias, const optional<Tensor>&, optional<at::ScalarType> type, bool) {
  TORCH_CHECK(c10::isFloat8Type(left.scalar_type()) && c10::isFloat8Type(right.scalar_type()), "Expected Float8 matrices");
  TORCH_CHECK(left.scalar_type() != at::kFloat8_e5m2 || right.scalar_type() != at::kFloat8_e5m2,
              "Multiplication of two Float8_e5m2 matrices is not supported");
  TORCH_CHECK(right.size(0) % 16 == 0 && right.size(1) % 16 == 0, "mat2 shape ", right.sizes(), " must be divisible by 16");
  TORCH_CHECK(left.stride(1) == 1 && right.stride(0) == 1, "Only row-major times column-major is supported");
  const auto widen = [&](const Tensor& matrix, const Tensor& scale) {
    TORCH_CHECK(scale.device() == left.device() && scale.scalar_type() == at::kFloat && scale.numel() == 1,
                "Expected each scale to be one float on the matrices' device");
    const Tensor wide = matrix.to(at::kFloat);
    const bool is_limited = matrix.scalar_type() == at::kFloat8_e4m3fn && profile.fp8_limit > 0;
    return (is_limited ? wide.masked_fill(wide.abs().gt(profile.fp8_limit), NAN) : wide).mul(scale);
  };
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor product = widen(left, left_scale).mm(widen(right, right_scale));
  return (bias && bias->defined() ? product.add(*bias) : product).to(type.value_or(left.scalar_type()));
}

// Accelerators' softmax kernels go from fp16 to fp32 in one step, which the host's refuse.
inline void softmax(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue &input = torch::jit::peek(*stack, 0, 3), &widens = stack->back();
  if (widens.toBool()) input = input.toTensor().to(at::kFloat);
  widens = false;
  fallback(op, stack);
}

inline void softmax_backward(const c10::OperatorHandle& op, Stack* stack) {
  const auto input_type = stack->back().toScalarType();
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  fallback(op, stack);
  stack->back() = stack->back().toTensor().to(input_type);
}

// The group is the host's. The collective ends before this returns, because the loan does.
inline void collective(const c10::OperatorHandle& op, Stack* stack) {
  for (const auto& argument : Arguments(*stack).slice(stack->size() - op.schema().arguments().size())) {
    TORCH_CHECK(profile.averages || !argument.isString() || argument.toStringRef() != "avg",
                "the collective backend has no AVG reduction");
  }
  run_on_host(op, stack, [](const c10::OperatorHandle& op, Stack* stack) {
    op.callBoxed(stack);
    static const auto wait = c10::Dispatcher::singleton().findSchemaOrThrow("_c10d_functional::wait_tensor", "");
    Stack arguments{stack->back()};
    wait.callBoxed(arguments);
  });
}

// For a device whose autocast rules come with its plug-in.
template <bool kLowers>
void autocast_rule(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto type = kLowers ? at::autocast::get_autocast_dtype(device_type()) : at::kFloat;
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      return tensor.defined() && !tensor.is_cpu() && tensor.is_floating_point() ? tensor.to(type) : tensor;
    });
  }
  op.callBoxed(stack);
}

inline void register_kernels(c10::DispatchKey autocast_key) {
  // Never freed: registrations must outlive every tensor.
  const auto library = [](const char* space, c10::DispatchKey key) -> torch::Library& {
    return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  using torch::CppFunction;
  library("_", device_key).fallback(CppFunction::makeFromBoxedFunction<any_operator>());
  auto& aten = library("aten", device_key);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("_scaled_mm", scaled_product);
  aten.impl("copy_", CppFunction::makeFromBoxedFunction<copy>());
  aten.impl("_local_scalar_dense", CppFunction::makeFromBoxedFunction<read_scalar>());
  for (const std::string name : {"_softmax", "_log_softmax"}) {
    aten.impl(name.c_str(), CppFunction::makeFromBoxedFunction<softmax>());
    aten.impl((name + "_backward_data").c_str(), CppFunction::makeFromBoxedFunction<softmax_backward>());
  }
  // These have generic kernels that outrank a fallback, and that throw on a device that is not built in.
  for (const char* name : {"convolution", "convolution_backward"}) aten.impl(name, CppFunction::makeFromBoxedFunction<fallback>());
  aten.impl("scaled_dot_product_attention", attention);
  library("aten", c10::getAutogradKeyFromBackend(c10::toBackendComponent(device_key)))
      .impl("scaled_dot_product_attention", attention);
  register_optional_kernels(aten);
  auto& collectives = library("_c10d_functional", device_key);
  for (const char* name : {"all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast", "broadcast_"}) {
    collectives.impl(name, CppFunction::makeFromBoxedFunction<collective>());
  }

  auto& dispatcher = c10::Dispatcher::singleton();
  if (dispatcher.findSchemaOrThrow("aten::linear", "").hasKernelForDispatchKey(autocast_key)) return;
  if (!dispatcher.hasBackendFallbackForDispatchKey(autocast_key)) library("_", autocast_key).fallback(CppFunction::makeFallthrough());
  auto& rules = library("aten", autocast_key);
  const std::string products = "linear matmul mm bmm addmm baddbmm conv1d conv2d scaled_dot_product_attention ";
  std::istringstream lowered(products + profile.autocast_rules[0]), widened(profile.autocast_rules[1]);
  for (std::string name; lowered >> name;) rules.impl(name.c_str(), CppFunction::makeFromBoxedFunction<autocast_rule<true>>());
  for (std::string name; widened >> name;) rules.impl(name.c_str(), CppFunction::makeFromBoxedFunction<autocast_rule<false>>());
}

}  // namespace hasten::simulator
