// libtorch's Kineto profiler, which writes Chrome traces. It is a library of its own, because few runs need it.
#include <backends.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <set>

#include "common.h"

namespace hasten {

using torch::profiler::impl::ActivityType;
using torch::profiler::impl::ProfilerConfig;
using torch::profiler::impl::ProfilerState;

// Kineto names an activity after its device, and has none for some. A template may ask whether a name exists.
template <typename Activity>
static std::set<Activity> activities_for(c10::DeviceType type) {
#define HASTEN_ACTIVITY(NAME)                                                  \
  if constexpr (requires { Activity::NAME; }) {                                \
    if (type == c10::DeviceType::NAME) return {Activity::CPU, Activity::NAME}; \
  }
  HASTEN_BUILT_IN_BACKENDS(HASTEN_ACTIVITY)
  HASTEN_ACTIVITY(PrivateUse1)
#undef HASTEN_ACTIVITY
  return {Activity::CPU};
}

HASTEN_API Status hasten_profiler_start(DeviceId device) {
  return guarded([&] {
    const ProfilerConfig config(ProfilerState::KINETO, /*report_input_shapes=*/true);
    const auto activities = activities_for<ActivityType>(device.get().type());
    torch::autograd::profiler::prepareProfiler(config, activities);
    torch::autograd::profiler::enableProfiler(config, activities);
  });
}

HASTEN_API Status hasten_profiler_stop(const char* path) {
  return guarded([&] { torch::autograd::profiler::disableProfiler()->save(path); });
}

}  // namespace hasten
