// What lets a host compiler build a GPU's kernels. It includes almost nothing, so that each takes a moment to compile.
//
// A block usually runs as one thread. Under a sanitizer it has all the threads of its launch, which wait for each other
// where a card's would, so a missing barrier is a data race.
#pragma once

#include "parameter.h"

#ifdef HASTEN_SANITIZED
#include <pthread.h>
#include <stdlib.h>
#endif

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

#define __expf __builtin_expf
#define expf __builtin_expf
#define logf __builtin_logf
#define erff __builtin_erff
#define tanhf __builtin_tanhf
#define sqrtf __builtin_sqrtf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

struct Dimension {
  unsigned x;
};

static Dimension gridDim, blockDim;

#ifndef HASTEN_SANITIZED

static Dimension blockIdx, threadIdx;

inline void __syncthreads() {}
inline float __shfl_xor_sync(unsigned, float, int) { __builtin_trap(); }

template <class Body>
void run_grid(unsigned blocks, unsigned, const Body& body) {
  gridDim.x = blocks;
  blockDim.x = 1;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) body();
}

#else

constexpr unsigned kHostWarpSize = 32;
constexpr unsigned kMostHostThreads = 1024;

static thread_local Dimension blockIdx, threadIdx;
static pthread_barrier_t block_barrier, warp_barriers[kMostHostThreads / kHostWarpSize];

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  // Calls take turns between two sets of values, so one wait is enough for each.
  static float values[2][kMostHostThreads];
  static thread_local unsigned turn = 0;
  turn ^= 1;
  values[turn][threadIdx.x] = value;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / kHostWarpSize]);
  return values[turn][threadIdx.x ^ distance];
}

template <class Body>
void run_grid(unsigned blocks, unsigned threads, const Body& body) {
  if (threads % kHostWarpSize != 0 || threads > kMostHostThreads) abort();
  gridDim.x = blocks;
  blockDim.x = threads;
  pthread_barrier_init(&block_barrier, nullptr, threads);
  for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, kHostWarpSize);

  struct Thread {
    pthread_t handle;
    unsigned index;
    const Body* body;
  } team[kMostHostThreads];
  const auto work = [](void* own) -> void* {
    threadIdx.x = static_cast<Thread*>(own)->index;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      // The blocks take turns, because they have the same shared memory here.
      if (blockIdx.x > 0) __syncthreads();
      (*static_cast<Thread*>(own)->body)();
    }
    return nullptr;
  };
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, 256 << 10);
  for (unsigned index = 0; index < threads; ++index) {
    team[index] = {{}, index, &body};
    if (pthread_create(&team[index].handle, &small_stack, work, &team[index]) != 0) abort();
  }
  for (unsigned index = 0; index < threads; ++index) pthread_join(team[index].handle, nullptr);

  pthread_attr_destroy(&small_stack);
  pthread_barrier_destroy(&block_barrier);
  for (auto& barrier : warp_barriers) pthread_barrier_destroy(&barrier);
}

#endif

namespace hasten::simulator {

// A card takes a launch's bytes on trust. Here each must be of the kind and size that the kernel declares.
inline bool receive(const Parameter& parameter, long long& value) {
  value = parameter.integer;
  return parameter.kind == Parameter::kInteger;
}

inline bool receive(const Parameter& parameter, float& value) {
  value = parameter.real;
  return parameter.kind == Parameter::kFloat;
}

template <class T>
bool receive(const Parameter& parameter, T*& value) {
  value = static_cast<T*>(parameter.address);
  const auto expected = __is_same(T, const T) ? Parameter::kRead : Parameter::kWritten;
  return parameter.kind == Parameter::kAbsent || (parameter.kind == expected && parameter.element_size == sizeof(T));
}

template <class Call>
bool with_arguments(const Parameter*, const Call& call) {
  call();
  return true;
}

template <class First, class... Rest, class Call>
bool with_arguments(const Parameter* parameters, const Call& call) {
  First first;
  if (!receive(parameters[0], first)) return false;
  return with_arguments<Rest...>(parameters + 1, [&](auto... rest) { call(first, rest...); });
}

template <class... Formals>
bool launch(void (*kernel)(Formals...), unsigned blocks, unsigned threads, const Parameter* parameters, unsigned count) {
  const auto run = [&](Formals... arguments) { run_grid(blocks, threads, [&] { kernel(arguments...); }); };
  return count == sizeof...(Formals) && with_arguments<Formals...>(parameters, run);
}

}  // namespace hasten::simulator

#define HASTEN_EXPORT_KERNEL(...)                                                                                      \
  extern "C" __attribute__((visibility("default"))) bool hasten_kernel(                                                \
      unsigned blocks, unsigned threads, const hasten::simulator::Parameter* parameters, unsigned count) {             \
    return hasten::simulator::launch(&__VA_ARGS__, blocks, threads, parameters, count);                                \
  }
