// Any operator on the simulated device: check it as the hardware would, count it, and run the host's kernel.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <unordered_set>

#include "capture.h"
#include "runtime.h"

namespace hasten::simulator {

using Arguments = c10::ArrayRef<c10::IValue>;
using torch::jit::Stack;

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

inline bool is_view(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  return !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
}

inline bool is_written(const c10::Argument& formal) { return formal.alias_info() && formal.alias_info()->isWrite(); }

inline std::vector<at::Tensor> tensors_in(Arguments values) {
  std::vector<at::Tensor> tensors;
  for (const auto& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.defined()) tensors.push_back(tensor);
      return tensor;
    });
  }
  return tensors;
}

class Tally {
 public:
  static Tally& get() {
    static auto* tally = new Tally;
    return *tally;
  }

  // A device that compiles would do so for each operator and each set of input shapes and types. Views are free.
  void count_call(const c10::OperatorHandle& op, Arguments arguments) {
    if (is_view(op.schema()) || Capture::is_replaying) return;
    size_t hash = std::hash<c10::OperatorName>()(op.operator_name());
    for (const auto& tensor : tensors_in(arguments)) {
      hash = c10::get_hash(hash, tensor.sizes().vec(), static_cast<int>(tensor.scalar_type()));
    }
    count_bytes(op, arguments);
    std::scoped_lock lock(mutex_);
    ++calls_;
    shapes_.insert(hash);
  }

  // Of a call's arguments or its results. So what it changes in place counts twice, as read and as written.
  void count_bytes(const c10::OperatorHandle& op, Arguments values) {
    if (is_view(op.schema()) || Capture::is_replaying) return;
    std::scoped_lock lock(mutex_);
    for (const auto& tensor : tensors_in(values)) bytes_ += tensor.numel() * tensor.itemsize();
  }

  void count_launch(uint64_t bytes) {
    std::scoped_lock lock(mutex_);
    ++calls_;
    bytes_ += bytes;
  }

  void count_wait() {
    Capture::refuse("a read by the host");
    std::scoped_lock lock(mutex_);
    ++waits_;
  }

  void count_blocking_upload() {
    std::scoped_lock lock(mutex_);
    ++blocking_uploads_;
  }

  Counters read() {
    std::scoped_lock lock(mutex_);
    return {calls_, shapes_.size(), waits_, Ledger::get().highest(), blocking_uploads_, bytes_};
  }

 private:
  std::mutex mutex_;
  uint64_t calls_ = 0, waits_ = 0, blocking_uploads_ = 0, bytes_ = 0;
  std::unordered_set<size_t> shapes_;
};

// The one device that a call runs on. As on real devices, a host tensor may be a scalar that is only read, or an
// index of advanced indexing.
inline c10::Device check_arguments(const c10::FunctionSchema& schema, Arguments arguments) {
  std::optional<c10::Device> common;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& formal = schema.arguments()[i];
    const auto meet = [&](c10::Device device) {
      if (device.type() == device_type()) device.set_index(resolve(device.index()));
      TORCH_CHECK(!common || *common == device, "Expected all tensors to be on the same device, but found ", *common,
                  " and ", device, " (", schema.name(), ", argument '", formal.name(), "')");
      common = device;
    };
    const bool is_index = formal.name() == "indices" && arguments[i].isList();
    if (arguments[i].isDevice()) meet(arguments[i].toDevice());
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.defined() && !(tensor.is_cpu() && !is_written(formal) && (tensor.dim() == 0 || is_index))) meet(tensor.device());
      return tensor;
    });
  }
  return common.value_or(c10::Device(device_type(), current_index));
}

using HostKernel = void (*)(const c10::OperatorHandle&, Stack*);

inline void hosts_own(const c10::OperatorHandle& op, Stack* stack) { op.callBoxed(stack); }

// `kernel` sees the arguments and the results as the host's.
inline void run_with_loan(const c10::OperatorHandle& op, Stack* stack, HostKernel kernel) {
  const auto& formals = op.schema().arguments();
  const size_t base = stack->size() - formals.size();
  const auto device = check_arguments(op.schema(), Arguments(*stack).slice(base));
  Tally::get().count_call(op, Arguments(*stack).slice(base));
  const c10::DeviceGuard on_device(device);

  at::Generator generator = host_generator(default_generator(device.index()));
  bool hides_its_generator = op.hasTag(at::Tag::nondeterministic_seeded);
  Loan loan;
  for (size_t i = 0; i < formals.size(); ++i) {
    c10::IValue& argument = (*stack)[base + i];
    if (formals[i].name() == "generator") {
      argument = argument.isNone() ? generator : host_generator(argument.toGenerator());
      hides_its_generator = false;
    } else if (argument.isDevice()) {
      argument = c10::Device(at::kCPU);
    } else if (argument.isStorage()) {
      argument = loan.lend(argument.toStorage());
    } else {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) { return loan.lend(tensor); });
    }
  }

  {
    // Kernels such as native_dropout draw only from the host's default generator, so it borrows the device's state.
    const auto swap_states = [&] {
      if (!hides_its_generator) return;
      at::Generator global = at::detail::getDefaultCPUGenerator();
      const at::Tensor state = global.get_state();
      global.set_state(generator.get_state());
      generator.set_state(state);
    };
    swap_states();
    const auto swap_back = c10::make_scope_exit(swap_states);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    kernel(op, stack);
    if (profile.broken_operator && c10::toString(op.operator_name()) == profile.broken_operator) {
      map_tensors(stack->size() > base ? (*stack)[base] : c10::IValue(), [](const at::Tensor& result) { return result.mul_(2); });
    }
  }
  loan.settle();
  for (size_t i = base; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) { return loan.take_back(tensor); });
  }
  Tally::get().count_bytes(op, Arguments(*stack).slice(base));
}

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack, HostKernel kernel) {
  if (!Capture::current || is_view(op.schema())) return run_with_loan(op, stack, kernel);

  const auto& formals = op.schema().arguments();
  const size_t base = stack->size() - formals.size();
  const Stack arguments(stack->begin() + base, stack->end());
  for (size_t i = 0; i < formals.size(); ++i) {
    if (!is_written(formals[i])) continue;
    for (const auto& tensor : tensors_in(arguments[i])) Capture::current->before_write(tensor);
  }
  run_with_loan(op, stack, kernel);
  const auto results = op.schema().is_mutable() ? std::vector<at::Tensor>() : tensors_in(Arguments(*stack).slice(base));
  for (const auto& result : results) Capture::current->after_result(result);
  Capture::current->record([=] {
    Stack again = arguments;
    run_with_loan(op, &again, kernel);
    const auto new_results = tensors_in(again);
    for (size_t i = 0; i < results.size(); ++i) Loan().lend(results[i]).copy_(Loan().lend(new_results[i]));
  });
}

inline void fallback(const c10::OperatorHandle& op, Stack* stack) { run_on_host(op, stack, hosts_own); }

template <HostKernel kKernel>
void on_host(const c10::OperatorHandle& op, Stack* stack) {
  run_on_host(op, stack, kKernel);
}

// A call's arguments by name, because private operators gain more with each release.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack* stack)
      : schema_(op.schema()), values_(torch::jit::pop(*stack, schema_.arguments().size())) {}

  const c10::IValue& operator[](const char* name) const { return values_[schema_.argumentIndexWithName(name).value()]; }

  at::Tensor tensor(const char* name) const { return (*this)[name].isNone() ? at::Tensor() : (*this)[name].toTensor(); }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> values_;
};

}  // namespace hasten::simulator
