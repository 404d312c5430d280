// What a GPU's runtime offers beside operators: launching hasten's own kernels, and graphs.
#pragma once

#include "fallback.h"
#include "parameter.h"

namespace hasten::simulator {

// `tensors` are all that the kernel reaches, and it writes the first `written` of them.
HASTEN_API Status hasten_launch(const char* name, Entry entry, unsigned blocks, unsigned threads, const Parameter* parameters,
                                unsigned count, const at::Tensor* const* tensors, size_t tensor_count, size_t written) {
  return guarded([&] {
    TORCH_CHECK(blocks > 0 && threads > 0 && threads <= 1024, "invalid configuration for ", name);
    const auto operands = borrow(tensors, tensor_count);
    uint64_t bytes = 0;
    for (const auto& tensor : operands) bytes += tensor.nbytes();
    Tally::get().count_launch(bytes);
    // Its results stay as fresh memory is, which is NaN.
    if (profile.broken_operator && std::string_view(name).starts_with(profile.broken_operator)) return;

    // It holds the operands, so that their memory stays for a replay.
    const auto run = [=, operands = operands, name = std::string(name), values = std::vector(parameters, parameters + count)] {
      // A kernel's shared memory is a static variable here.
      static std::mutex one_at_a_time;
      const std::scoped_lock lock(one_at_a_time);
      TORCH_CHECK(entry(blocks, threads, values.data(), count), name, " declares other parameters than it was given");
    };
    if (Capture::current) {
      for (size_t i = 0; i < written; ++i) Capture::current->before_write(operands[i]);
      Capture::current->record(run);
    }
    run();
  });
}

// These stand in for the methods of PyTorch's class, and so throw as they do.
HASTEN_API void hasten_graph_construct(void* memory, bool) { new (memory) Capture; }
HASTEN_API void hasten_graph_destruct(void* graph) { static_cast<Capture*>(graph)->~Capture(); }
HASTEN_API void hasten_graph_begin(void* graph, std::pair<unsigned long long, unsigned long long>, int) {
  static_cast<Capture*>(graph)->begin();
}
HASTEN_API void hasten_graph_end(void* graph) { static_cast<Capture*>(graph)->end(); }
HASTEN_API void hasten_graph_replay(void* graph) {
  Tally::get().count_launch(0);
  static_cast<Capture*>(graph)->replay();
}

}  // namespace hasten::simulator
