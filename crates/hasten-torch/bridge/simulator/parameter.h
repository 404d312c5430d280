// One argument of a kernel's launch. `src/cuda/launch.rs` is the other side.
#pragma once

namespace hasten::simulator {

struct Parameter {
  enum Kind : int { kInteger, kFloat, kRead, kWritten, kAbsent };

  union {
    long long integer;
    float real;
    void* address;
  };
  Kind kind;
  int element_size;
};

// Gives false, and runs nothing, if the parameters are not those that the kernel declares.
using Entry = bool (*)(unsigned blocks, unsigned threads, const Parameter* parameters, unsigned count);

}  // namespace hasten::simulator
