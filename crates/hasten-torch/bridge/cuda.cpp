// What must be said to libtorch about NVIDIA's libraries.
#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <memory>
#include <unordered_map>

#include "common.h"

namespace hasten {

// cuDNN builds a plan for each new shape, which can take longer than many steps.
HASTEN_API void hasten_avoid_planned_attention() { at::globalContext().setSDPUseCuDNN(false); }

// Names the memory that captured work allocates from.
using PoolId = std::pair<unsigned long long, unsigned long long>;

// The methods of `at::cuda::CUDAGraph`, found by their symbols, because its header needs a CUDA toolkit.
struct GraphMethods {
  void (*construct)(void*, bool keep_graph);
  void (*destruct)(void*);
  void (*capture_begin)(void*, PoolId pool, int mode);
  void (*capture_end)(void*);
  void (*replay)(void*);
};

struct Graph {
  explicit Graph(const GraphMethods& methods) : methods(methods) { methods.construct(object, false); }
  ~Graph() { methods.destruct(object); }

  GraphMethods methods;
  std::shared_ptr<PoolId> pool;
  // The default stream cannot be captured.
  c10::OptionalStreamGuard on_side_stream;
  // The class takes less than 1 KiB.
  alignas(64) char object[16 << 10];
};

// A thread's graphs run one at a time, so they share a pool, and together need only the memory of the largest.
static std::shared_ptr<PoolId> pool_on(c10::Device device) {
  static thread_local std::unordered_map<c10::Device, std::weak_ptr<PoolId>> pools;
  // PyTorch counts its own from 1.
  static std::atomic<unsigned long long> next = 1ULL << 48;
  auto pool = pools[device].lock();
  // A pool that has lost its last graph may not be used again.
  if (!pool) pools[device] = pool = std::make_shared<PoolId>(0, next++);
  return pool;
}

HASTEN_API Status hasten_graph_capture_begin(const GraphMethods* methods, DeviceId device, Graph** out) {
  return guarded([&] {
    // One for all captures, because cuBLAS keeps a workspace for each stream.
    static thread_local std::optional<c10::Stream> side;
    if (!side || side->device() != device.get()) side = c10::impl::VirtualGuardImpl(device.get().type()).getNewStream(device.get());
    // Other threads, such as a collective's watchdog, may go on using the device.
    constexpr int kThreadLocalMode = 1;
    auto graph = std::make_unique<Graph>(*methods);
    graph->pool = pool_on(device.get());
    graph->on_side_stream.reset_stream(*side);
    methods->capture_begin(graph->object, *graph->pool, kThreadLocalMode);
    *out = graph.release();
  });
}

HASTEN_API Status hasten_graph_capture_end(Graph* graph) {
  const Status status = guarded([&] { graph->methods.capture_end(graph->object); });
  graph->on_side_stream.reset();
  return status;
}

HASTEN_API Status hasten_graph_launch(Graph* graph) {
  return guarded([&] { graph->methods.replay(graph->object); });
}

HASTEN_API void hasten_graph_free(Graph* graph) { delete graph; }

}  // namespace hasten
