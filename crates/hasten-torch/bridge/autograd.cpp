// Gradients: modes, the backward pass, hooks, and graph nodes whose backward is written in Rust.
#include <ATen/EmptyTensor.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "common.h"

namespace hasten {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A Rust closure from tensors to tensors. It owns the inputs that it is given, and gives up the outputs.
struct Closure {
  void* state;
  bool (*call)(void* state, at::Tensor* const* inputs, size_t input_count, at::Tensor** outputs, size_t output_count);
  void (*drop)(void* state);
};

class Callback : public torch::CustomClassHolder {
 public:
  Callback(Closure closure, size_t output_count) : closure_(closure), output_count_(output_count) {}
  Callback(const Callback&) = delete;
  ~Callback() override { closure_.drop(closure_.state); }

  variable_list operator()(variable_list inputs) const {
    std::vector<at::Tensor*> given, taken(output_count_, nullptr);
    for (auto& input : inputs) given.push_back(give(std::move(input)));
    const bool succeeded = closure_.call(closure_.state, given.data(), given.size(), taken.data(), taken.size());
    variable_list outputs;
    for (auto* output : taken) {
      outputs.push_back(output ? std::move(*output) : at::Tensor());
      delete output;
    }
    TORCH_CHECK(succeeded, "a backward callback failed");
    return outputs;
  }

 private:
  Closure closure_;
  size_t output_count_;
};

struct NodeParts {
  c10::intrusive_ptr<Callback> backward;
  variable_list outputs;
};

struct RustNode : torch::autograd::Function<RustNode> {
  static variable_list forward(AutogradContext* context, at::TensorList, NodeParts* parts) {
    context->saved_data["backward"] = c10::IValue::make_capsule(parts->backward);
    context->set_materialize_grads(false);
    // Only aliases join the graph, so a closure that captured an output does not keep its own node alive.
    variable_list aliases;
    for (const auto& output : parts->outputs) aliases.push_back(output.variable_data());
    return aliases;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto capsule = context->saved_data["backward"].toCapsule();
    auto input_gradients = static_cast<const Callback&>(*capsule)(std::move(gradients));
    input_gradients.emplace_back();  // for `parts`
    return input_gradients;
  }
};

struct GradientHook : torch::autograd::PostAccumulateGradHook {
  explicit GradientHook(Closure closure) : callback(closure, 0) {}
  void operator()(const at::Tensor& leaf) override { callback({leaf.grad()}); }
  Callback callback;
};

HASTEN_API bool hasten_grad_enabled() { return c10::GradMode::is_enabled(); }

HASTEN_API void hasten_set_grad_enabled(bool enabled) { c10::GradMode::set_enabled(enabled); }

HASTEN_API Status hasten_set_requires_grad(const at::Tensor* tensor, bool required) {
  return guarded([&] { tensor->requires_grad_(required); });
}

HASTEN_API Status hasten_grad(const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] { *out = give(tensor->grad()); });
}

HASTEN_API Status hasten_set_grad(const at::Tensor* tensor, const at::Tensor* gradient) {
  return guarded([&] {
    TORCH_CHECK(gradient->sizes() == tensor->sizes() && gradient->dtype() == tensor->dtype() &&
                    gradient->device() == tensor->device(),
                "a gradient must have its tensor's shape, type and device");
    // Fused optimizers walk both in the order of their memory.
    const bool needs_strides = !tensor->is_contiguous() && tensor->is_non_overlapping_and_dense();
    tensor->mutable_grad() =
        needs_strides ? gradient->new_empty_strided(tensor->sizes(), tensor->strides()).copy_(*gradient) : *gradient;
  });
}

HASTEN_API Status hasten_clear_grad(const at::Tensor* tensor) {
  return guarded([&] { tensor->mutable_grad().reset(); });
}

HASTEN_API Status hasten_backward(const at::Tensor* const* outputs, const at::Tensor* const* gradients, size_t count) {
  return guarded([&] {
    // Rust closures are not `Send`, so the engine must call them on this thread, whatever the device.
    struct OnThisThread {
      bool previous = c10::AutogradState::get_tls_state().get_multithreading_enabled();
      OnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
      ~OnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(previous); }
    } on_this_thread;
    try {
      torch::autograd::backward(borrow(outputs, count), borrow(gradients, count));
    } catch (...) {
      // The engine leaves a failed pass's tasks in its queue, where they hold their tensors until the next pass.
      torch::autograd::backward({at::Tensor(at::detail::empty_cpu({}, at::kFloat)).requires_grad_()}, {});
      throw;
    }
  });
}

HASTEN_API Status hasten_attach_backward(const at::Tensor* const* inputs, size_t input_count,
                                         const at::Tensor* const* outputs, size_t output_count, Closure backward,
                                         at::Tensor** attached) {
  return guarded([&] {
    NodeParts parts{c10::make_intrusive<Callback>(backward, input_count), borrow(outputs, output_count)};
    const auto list = borrow(inputs, input_count);
    auto results = RustNode::apply(at::TensorList(list), &parts);
    for (size_t i = 0; i < output_count; ++i) attached[i] = give(std::move(results[i]));
  });
}

HASTEN_API Status hasten_on_grad_ready(const at::Tensor* leaf, Closure closure) {
  return guarded([&] {
    auto hook = std::make_unique<GradientHook>(closure);
    TORCH_CHECK(leaf->is_leaf() && leaf->requires_grad(), "only a leaf that requires a gradient can have this hook");
    // Replacing a hook could free it while it runs.
    TORCH_CHECK(!torch::autograd::impl::post_acc_grad_hooks(*leaf), "the tensor already has this hook");
    torch::autograd::impl::set_post_acc_grad_hooks(*leaf, std::move(hook));
  });
}

}  // namespace hasten
