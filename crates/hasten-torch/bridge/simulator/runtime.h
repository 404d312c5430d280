// What libtorch asks of a device besides operators: the current device, streams, generators and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "profile.h"

namespace hasten::simulator {

// Each device has one stream, which is always idle.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return device_type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return profile.devices; }
  Device getDevice() const override { return {type(), current_index}; }
  void setDevice(Device device) const override { current_index = resolve(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device device) const override { return {type(), std::exchange(current_index, resolve(device.index()))}; }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, {type(), resolve(device.index())}); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {
    TORCH_CHECK(profile.synchronizes_streams, "Backend doesn't support synchronizing streams.");
  }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

// A host generator under the device's label.
struct DeviceGenerator final : c10::GeneratorImpl {
  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl({device_type(), index}, c10::DispatchKeySet(device_key)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->host = host.clone();
    return copy;
  }

  at::Generator host = at::detail::createCPUGenerator();
};

inline at::Generator new_generator(c10::DeviceIndex index) {
  return profile.host_generators ? at::detail::createCPUGenerator() : at::make_generator<DeviceGenerator>(index);
}

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* all = [] {
    auto* generators = new std::vector<at::Generator>;
    for (c10::DeviceIndex each = 0; each < profile.devices; ++each) generators->push_back(new_generator(each));
    return generators;
  }();
  return (*all)[resolve(index)];
}

inline at::Generator host_generator(const at::Generator& generator) {
  const auto expected = profile.host_generators ? at::kCPU : device_type();
  TORCH_CHECK(generator.device().type() == expected, "Expected a '", expected, "' device type for generator but found '",
              generator.device().type(), "'");
  return profile.host_generators ? generator : generator.get<DeviceGenerator>()->host;
}

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return profile.devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(resolve(index)); }
};

}  // namespace hasten::simulator
