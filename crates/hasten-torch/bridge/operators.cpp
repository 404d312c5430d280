// Any operator by name, through the dispatcher.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "common.h"

namespace hasten {

enum Tag : int32_t { kNone, kTensor, kInt, kFloat, kBool, kString, kIntList, kTensorList, kDevice, kGenerator };

struct Argument {
  Tag tag;
  int64_t integer;  // also a list's length
  double real;
  const void* pointer;
};

// While a unit runs on another accelerator than its model's, what it captured there is brought to it.
static thread_local std::optional<c10::Device> visited;

static void bring(c10::IValue& value) {
  const auto brought = [](const at::Tensor& tensor) { return tensor.is_cpu() ? tensor : tensor.to(*visited); };
  if (value.isTensor()) value = brought(value.toTensor());
  if (!value.isTensorList()) return;
  auto list = value.toTensorVector();
  for (auto& tensor : list) tensor = brought(tensor);
  value = list;
}

HASTEN_API void hasten_visit(const DeviceId* device) { visited = device ? std::optional(device->get()) : std::nullopt; }

static c10::IValue to_value(const Argument& argument) {
  const auto length = static_cast<size_t>(argument.integer);
  switch (argument.tag) {
    case kNone: return {};
    case kTensor: return present(*static_cast<const at::Tensor*>(argument.pointer));
    case kInt: return argument.integer;
    case kFloat: return argument.real;
    case kBool: return argument.integer != 0;
    case kString: return std::string(static_cast<const char*>(argument.pointer), length);
    case kIntList: return c10::IntArrayRef(static_cast<const int64_t*>(argument.pointer), length);
    case kTensorList: {
      auto list = borrow(static_cast<const at::Tensor* const*>(argument.pointer), length);
      for (const auto& tensor : list) present(tensor);
      return list;
    }
    case kDevice: return static_cast<const DeviceId*>(argument.pointer)->get();
    case kGenerator: return *static_cast<const at::Generator*>(argument.pointer);
  }
  TORCH_CHECK(false, "unknown argument tag ", static_cast<int>(argument.tag));
}

HASTEN_API Status hasten_operator_find(const char* name, const char* overload, const c10::OperatorHandle** out) {
  return guarded([&] { *out = new c10::OperatorHandle(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)); });
}

// The text lasts until this thread's next call.
HASTEN_API const char* hasten_operator_schema(const c10::OperatorHandle* op) {
  static thread_local std::string text;
  text = c10::toString(op->schema());
  return text.c_str();
}

// A fallback, which may run the operator on the host, does not count.
HASTEN_API Status hasten_operator_has_kernel(const c10::OperatorHandle* op, DeviceId device, bool* out) {
  return guarded([&] { *out = op->hasKernelForDispatchKey(c10::computeDispatchKey({}, at::kStrided, device.get())); });
}

static at::Tensor on_host(int64_t number) {
  at::Tensor tensor = at::detail::empty_cpu({}, at::kLong);
  *static_cast<int64_t*>(tensor.mutable_data_ptr()) = number;
  return tensor;
}

// Inputs left off the end take the schema's defaults. Outputs are counted from the end, because a new release of
// PyTorch may add inputs before them. Each tensor of the result goes to `receive`, in order.
HASTEN_API Status hasten_operator_call(const c10::OperatorHandle* op, const Argument* arguments, size_t count,
                                       void (*receive)(void*, at::Tensor*), void* results) {
  return guarded([&] {
    const auto& formals = op->schema().arguments();
    TORCH_CHECK(count <= formals.size(), "too many arguments for ", op->schema());
    std::vector<c10::IValue> stack;
    stack.reserve(formals.size());
    size_t outputs = 0;
    while (outputs < count && formals[formals.size() - 1 - outputs].is_out()) ++outputs;
    const size_t inputs = count - outputs;
    for (size_t i = 0; i < inputs; ++i) stack.push_back(to_value(arguments[i]));
    for (size_t i = 0; visited && i < inputs; ++i) {
      // A write to a copy would be lost.
      if (!formals[i].alias_info() || !formals[i].alias_info()->isWrite()) bring(stack[i]);
    }
    for (size_t i = inputs; i < formals.size() - outputs; ++i) {
      TORCH_CHECK(formals[i].default_value(), "argument ", formals[i].name(), " is missing for ", op->schema());
      stack.push_back(*formals[i].default_value());
    }
    for (size_t i = inputs; i < count; ++i) stack.push_back(to_value(arguments[i]));
    op->callBoxed(stack);
    for (auto& value : stack) {
      if (value.isTensorList()) {
        for (auto& tensor : value.toTensorVector()) receive(results, give(std::move(tensor)));
      } else if (value.isInt()) {
        receive(results, give(on_host(value.toInt())));
      } else {
        receive(results, give(std::move(value).toTensor()));
      }
    }
  });
}

}  // namespace hasten
