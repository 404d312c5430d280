// What all the kernels share: number formats, moving eight numbers at once, and reducing over a block.
//
// The kernels include no headers, so NVRTC needs no toolkit and a host compiler can build them for the simulator. Each
// is right for any number of blocks, and of threads that is one or whole warps. No sum depends on timing.

#define KERNEL __global__ __launch_bounds__(kMaxThreads) void
#define INLINE __device__ __forceinline__

using int64 = long long;
using uint32 = unsigned int;
using uint8 = unsigned char;

constexpr int kMaxThreads = 512;
constexpr int kWarpSize = 32;
// A thread takes this many neighbouring numbers, which in 16 bits is one load of the widest kind.
constexpr int kLanes = 8;
constexpr float kLowestFloat = -3.402823466e38f;

struct bf16 {
  unsigned short bits;
};

struct f16 {
  unsigned short bits;
};

// Rounds to the nearest magnitude of a smaller format, with ties to even. Whatever is too large becomes `largest`.
template <int kMantissaBits, int kExponentBias>
INLINE uint32 round_magnitude(float value, uint32 largest) {
  constexpr int kDroppedBits = 23 - kMantissaBits;
  constexpr uint32 kSmallestNormal = uint32(128 - kExponentBias) << 23;
  const uint32 magnitude = __float_as_uint(value) & 0x7fffffff;
  if (magnitude < kSmallestNormal) {
    // The last bit of this float is worth the format's smallest number, so the addition does the rounding.
    constexpr uint32 kShifter = kSmallestNormal + (uint32(kDroppedBits) << 23);
    return __float_as_uint(__uint_as_float(magnitude) + __uint_as_float(kShifter)) - kShifter;
  }
  const uint32 rebiased = magnitude - (uint32(127 - kExponentBias) << 23);
  const uint32 is_odd = rebiased >> kDroppedBits & 1;
  const uint32 rounded = (rebiased + (1u << (kDroppedBits - 1)) - 1 + is_odd) >> kDroppedBits;
  return rounded < largest ? rounded : largest;
}

INLINE uint32 sign_bit(float value) { return __float_as_uint(value) >> 31; }

INLINE float to_float(float value) { return value; }

INLINE float to_float(bf16 value) { return __uint_as_float(uint32(value.bits) << 16); }

INLINE float to_float(f16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32 sign = uint32(value.bits >> 15) << 31;
  const uint32 magnitude = uint32(value.bits & 0x7fff) << 13;
  if ((value.bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude);
  return __uint_as_float(sign | magnitude) * 0x1p112f;
#endif
}

INLINE void convert(float value, float& result) { result = value; }

INLINE void convert(float value, bf16& result) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const uint32 bits = __float_as_uint(value);
  result.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE void convert(float value, f16& result) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  result.bits = value != value ? 0x7e00 : sign_bit(value) << 15 | round_magnitude<10, 15>(value, 0x7c00);
#endif
}

// The value as it would be after being stored in `T`.
template <class T>
INLINE float rounded_to(float value) {
  T stored;
  convert(value, stored);
  return to_float(stored);
}

// Loops over its lanes are unrolled, so it lives in registers.
struct Floats {
  float lanes[kLanes];

  INLINE float& operator[](int lane) { return lanes[lane]; }
  INLINE float operator[](int lane) const { return lanes[lane]; }
};

#define FOR_EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < kLanes; ++lane)

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Vector {
  T lanes[kLanes];
};

template <class T>
INLINE bool is_whole_vector(const T* address, int64 count) {
  return count >= kLanes && reinterpret_cast<unsigned long long>(address) % alignof(Vector<T>) == 0;
}

// `count` numbers are left in the row. Lanes beyond them are zero.
template <class T>
INLINE Vector<T> load_vector(const T* address, int64 count) {
  if (is_whole_vector(address, count)) return *reinterpret_cast<const Vector<T>*>(address);
  Vector<T> vector;
  FOR_EACH_LANE(lane) vector.lanes[lane] = lane < count ? address[lane] : T{};
  return vector;
}

template <class T>
INLINE void store_vector(T* address, int64 count, const Vector<T>& vector) {
  if (is_whole_vector(address, count)) {
    *reinterpret_cast<Vector<T>*>(address) = vector;
    return;
  }
  FOR_EACH_LANE(lane) {
    if (lane < count) address[lane] = vector.lanes[lane];
  }
}

template <class T>
INLINE Floats load(const T* address, int64 count) {
  const Vector<T> vector = load_vector(address, count);
  Floats values;
  FOR_EACH_LANE(lane) values[lane] = to_float(vector.lanes[lane]);
  return values;
}

template <class T>
INLINE void store(T* address, int64 count, const Floats& values) {
  Vector<T> vector;
  FOR_EACH_LANE(lane) convert(values[lane], vector.lanes[lane]);
  store_vector(address, count, vector);
}

// The first column of each vector that this thread takes, when a block shares a row.
#define FOR_EACH_VECTOR_OF_ROW(column, width) \
  for (int64 column = threadIdx.x * kLanes; column < (width); column += blockDim.x * kLanes)

// The items that this thread takes, when the whole grid shares them. There are fewer than 2³¹.
#define FOR_EACH_ITEM(item, count) \
  for (uint32 item = blockIdx.x * blockDim.x + threadIdx.x; item < uint32(count); item += gridDim.x * blockDim.x)

INLINE uint32 vectors_in(int64 width) { return (width + kLanes - 1) / kLanes; }

// Where an item starts, when each is a vector of a matrix.
struct Place {
  int64 row;
  int64 column;

  INLINE Place(uint32 item, int64 width) : row(item / vectors_in(width)), column(item % vectors_in(width) * kLanes) {}
};

struct Sum {
  INLINE float operator()(float first, float second) const { return first + second; }
};

struct Max {
  INLINE float operator()(float first, float second) const { return fmaxf(first, second); }
};

// Every thread of the block must call it, and each gets the result. It is also a barrier.
template <class Operation>
INLINE float block_reduce(float value, Operation operation) {
  __shared__ float by_warp[kMaxThreads / kWarpSize];
  if (blockDim.x == 1) return value;
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = operation(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = by_warp[0];
  for (uint32 warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = operation(value, by_warp[warp]);
  // The next reduction writes to the same memory.
  __syncthreads();
  return value;
}
