// The operators that only some devices have kernels for, and what the others do in their place.
#pragma once

#include <torch/library.h>

#include "attention.h"

namespace hasten::simulator {

inline void refuse_fused_optimizer(const c10::OperatorHandle&, Stack*) { TORCH_CHECK(false, profile.fused_optimizer_error); }

inline void fused_optimizer(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto grad_scale = schema.argumentIndexWithName("grad_scale").value();
  if (profile.ignores_grad_scale) torch::jit::peek(*stack, grad_scale, schema.arguments().size()) = c10::IValue();
  op.callBoxed(stack);
}

inline void exp_in_one_type(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor input = torch::jit::peek(*stack, 0, 2).toTensor(), result = torch::jit::peek(*stack, 1, 2).toTensor();
  TORCH_CHECK(result.itemsize() >= input.itemsize(), "no kernel for exp from ", input.scalar_type(), " to ", result.scalar_type());
  op.callBoxed(stack);
}

inline void masked_scale(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  const Tensor input = call.tensor("grad_output"), mask = call.tensor("mask");
  TORCH_CHECK(mask.scalar_type() == at::kBool, "Mask should be Bool Scalar Type");
  stack->emplace_back(input.to(at::kFloat).mul(mask).mul(call["scale"].toDouble()).to(input.scalar_type()));
}

inline Tensor wide_product(const Tensor& left, const Tensor& right, const Call& call) {
  TORCH_CHECK(is_half(left) && left.dtype() == right.dtype(), "input dtypes must be the same, and of 16 bits");
  TORCH_CHECK(call["out_dtype"].toScalarType() == at::kFloat, "out_dtype must be fp32 for fp16 or bf16 inputs");
  return left.to(at::kFloat).mm(right.to(at::kFloat));
}

inline void wide_mm(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  stack->emplace_back(wide_product(call.tensor("self"), call.tensor("mat2"), call));
}

inline void wide_addmm(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  const Tensor product = wide_product(call.tensor("mat1"), call.tensor("mat2"), call).mul(call["alpha"].toScalar());
  stack->emplace_back(call.tensor("out").copy_(product.add(call.tensor("self"), call["beta"].toScalar())));
}

// The host's kernel checks strides as a card's does. Only a card's also needs aligned memory, bf16 and few groups.
inline void grouped_mm(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = op.schema().arguments().size();
  for (const size_t index : {0, 1}) {
    const Tensor matrix = torch::jit::peek(*stack, index, arguments).toTensor();
    TORCH_CHECK(matrix.scalar_type() == at::kBFloat16, "a grouped matmul without a wait needs bf16");
    TORCH_CHECK(matrix.storage_offset() % 8 == 0 && (matrix.dim() == 2 || matrix.stride(0) % 8 == 0), "expected data_ptr to be aligned to 16 bytes");
  }
  TORCH_CHECK(torch::jit::peek(*stack, 2, arguments).toTensor().numel() < 1024, "Can't process more than 1024 groups");
  op.callBoxed(stack);
}

// A device adds up a tree of partial sums, and so keeps digits that the host's running sum would lose.
inline void norms(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  std::vector<Tensor> results;
  for (const Tensor& tensor : call["self"].toTensorVector()) {
    const auto type = call["dtype"].toOptional<at::ScalarType>().value_or(tensor.scalar_type());
    results.push_back(tensor.to(at::kDouble).norm(call["ord"].toScalar()).to(type));
  }
  stack->emplace_back(results);
}

inline bool lists(const std::string& name) {
  return (" " + std::string(profile.optional_operators) + " ").find(" " + name + " ") != std::string::npos;
}

// What an operator comes to that has no kernel of the device's own.
inline void any_operator(const c10::OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  if (name == "aten::_fused_adamw_" || name == "aten::_fused_sgd_" || name == "aten::_fused_sdp_choice") {
    TORCH_CHECK(profile.falls_back_to_host, "Could not run '", name, "' with arguments from the '", profile.name, "' backend");
    // Its arguments would travel to the host and back.
    Tally::get().count_wait();
  }
  fallback(op, stack);
}

template <HostKernel kKernel>
void register_on_host(torch::Library& aten, const char* name) {
  // An older PyTorch lacks some of them.
  if (!c10::Dispatcher::singleton().findOp(torch::jit::parseName("aten::" + std::string(name)))) return;
  aten.impl(name, torch::CppFunction::makeFromBoxedFunction<on_host<kKernel>>());
}

inline void register_optional_kernels(torch::Library& aten) {
  for (const char* name : {"_fused_adamw_", "_fused_sgd_"}) {
    if (profile.fused_optimizer_error) {
      aten.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_fused_optimizer>());
    } else if (lists(name)) {
      register_on_host<fused_optimizer>(aten, name);
    }
  }
  if (!profile.narrows_results) register_on_host<exp_in_one_type>(aten, "exp.out");
  if (lists("native_dropout_backward")) register_on_host<masked_scale>(aten, "native_dropout_backward");
  if (lists("mm.dtype")) register_on_host<wide_mm>(aten, "mm.dtype");
  if (lists("addmm.dtype_out")) register_on_host<wide_addmm>(aten, "addmm.dtype_out");
  if (lists("_grouped_mm")) register_on_host<grouped_mm>(aten, "_grouped_mm");
  // Elsewhere each is a loop over the tensors, and counts as that many calls.
  if (lists("_foreach")) {
    register_on_host<norms>(aten, "_foreach_norm.Scalar");
    for (const char* name : {"_foreach_copy_", "_foreach_add_.List", "_foreach_add_.Scalar", "_foreach_mul_.Scalar", "_foreach_div_.Tensor",
                             "_foreach_lerp_.Scalar", "_foreach_addcmul_.Scalar", "_foreach_addcdiv_.Scalar", "_foreach_sqrt"}) {
      register_on_host<hosts_own>(aten, name);
    }
  }
  if (profile.flash != Flash::kAbsent || profile.efficient_attention) {
    aten.impl("_fused_sdp_choice", choose_attention);
    register_on_host<efficient_forward>(aten, "_scaled_dot_product_efficient_attention");
    register_on_host<efficient_backward>(aten, "_scaled_dot_product_efficient_attention_backward");
  }
  if (profile.flash == Flash::kVarlen) {
    register_on_host<varlen_forward>(aten, "_flash_attention_forward");
    register_on_host<varlen_backward>(aten, "_flash_attention_backward");
  }
}

}  // namespace hasten::simulator
