// Host memory and host kernels, registered with libtorch under an accelerator's own device type. It stands in for the
// vendor's library and for nothing else. It does not model speed or the rounding of the vendor's kernels.
#include <ATen/Context.h>

// Generated from the list of vendors: HASTEN_BUILT_IN_BACKENDS(X) is X(NAME) for each that libtorch has a type for.
#include "backends.h"
#include "kernels.h"
#include "launches.h"

namespace hasten::simulator {

// Gives the key of the device's autocast rules.
static c10::DispatchKey register_hooks() {
#define HASTEN_REGISTER_HOOKS(NAME)                                                                                  \
  if (device_type() == c10::DeviceType::NAME) {                                                                      \
    struct Present final : Hooks<at::NAME##HooksInterface> {                                                         \
      bool has##NAME() const override { return true; }                                                               \
    };                                                                                                               \
    at::NAME##HooksRegistry()->Register(#NAME "Hooks", [](auto...) { return std::make_unique<Present>(); });         \
    /* libtorch asks for a device's hooks once, and remembers their absence. */                                      \
    TORCH_CHECK(at::detail::get##NAME##Hooks().has##NAME(), "PyTorch was used before the device was chosen");        \
    device_key = c10::DispatchKey::NAME;                                                                             \
    return c10::DispatchKey::Autocast##NAME;                                                                         \
  }
  HASTEN_BUILT_IN_BACKENDS(HASTEN_REGISTER_HOOKS)

  c10::register_privateuse1_backend(profile.name);
  at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
  device_key = c10::DispatchKey::PrivateUse1;
  return c10::DispatchKey::AutocastPrivateUse1;
}

// The profile's texts must live as long as the process. Call it once.
HASTEN_API Status hasten_simulate(const Profile* wanted) {
  return guarded([&] {
#define HASTEN_REFUSE_LOADED(NAME) \
  TORCH_CHECK(!c10::impl::hasDeviceGuardImpl(c10::DeviceType::NAME), "this process has already loaded PyTorch's " #NAME " library");
    HASTEN_BUILT_IN_BACKENDS(HASTEN_REFUSE_LOADED)
    TORCH_CHECK(wanted->devices <= kMostDevices, "at most ", int(kMostDevices), " devices can be simulated");
    profile = *wanted;
    const auto autocast_key = register_hooks();
    c10::impl::DeviceGuardImplRegistrar(device_type(), new Guard);
    c10::SetAllocator(device_type(), allocator());
    register_kernels(autocast_key);
  });
}

HASTEN_API void hasten_counters(Counters* out) { *out = Tally::get().read(); }

}  // namespace hasten::simulator
