// What the simulated device is like. `simulator.rs` fills this in from the vendor's file.
#pragma once

#include <c10/core/DispatchKey.h>

#include "../common.h"

namespace hasten::simulator {

enum class Flash : int8_t { kAbsent, kDense, kVarlen };

// A null text stands for a failure that the device does not have.
struct Profile {
  const char* name;
  int8_t type;
  int8_t devices;
  size_t capacity;
  size_t largest_allocation;
  // A bit for each scalar type.
  uint64_t missing_types;
  double fp8_limit;
  const char* float64_error;
  const char* out_of_memory_text;
  const char* free_memory_error;
  const char* fused_optimizer_error;
  // Operators' names with spaces between: those that autocast lowers besides the products, and those that it widens.
  const char* autocast_rules[2];
  // Names with spaces between. `_foreach` stands for all of that family.
  const char* optional_operators;
  // One whose results are doubled, as a faulty library's might be, or a kernel of hasten's that is to do nothing.
  const char* broken_operator;
  Flash flash;
  bool efficient_attention;
  bool plans_attention;
  bool host_generators;
  bool averages;
  bool synchronizes_streams;
  bool launches_late;
  bool falls_back_to_host;
  bool ignores_grad_scale;
  bool narrows_results;
};

struct Counters {
  uint64_t calls;
  uint64_t shapes;
  uint64_t waits;
  uint64_t peak_memory;
  uint64_t blocking_uploads;
  uint64_t bytes;
};

constexpr c10::DeviceIndex kMostDevices = 8;

static Profile profile;
static c10::DispatchKey device_key;
static thread_local c10::DeviceIndex current_index = 0;

inline c10::DeviceType device_type() { return static_cast<c10::DeviceType>(profile.type); }

inline c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < profile.devices, "invalid device index ", int(index), ": this process has ", int(profile.devices));
  return index < 0 ? current_index : index;
}

inline void check_type(at::ScalarType type) {
  if (!(profile.missing_types >> static_cast<int>(type) & 1)) return;
  TORCH_CHECK(type != at::kDouble, profile.float64_error);
  TORCH_CHECK(false, "the device does not support ", type);
}

}  // namespace hasten::simulator
