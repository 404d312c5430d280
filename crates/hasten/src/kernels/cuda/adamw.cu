// AdamW on any number of weights in one launch. It computes in 32 bits, and rounds back to bf16 stochastically.

// Adding random low bits and then dropping them rounds up with the probability that leaves the mean unchanged.
INLINE void store_rounded(bf16* address, int64 count, const Floats& values, const Vector<uint32>& noise) {
  Vector<bf16> rounded;
  FOR_EACH_LANE(lane) {
    // The carry would turn a NaN whose bits are all ones into a zero.
    rounded.lanes[lane].bits = values[lane] != values[lane] ? 0x7fc0 : (__float_as_uint(values[lane]) + noise.lanes[lane]) >> 16;
  }
  store_vector(address, count, rounded);
}

// The last weight whose first tile is not beyond this one.
INLINE int64 weight_of_tile(const int64* first_tiles, int64 weights, int64 tile) {
  int64 weight = 0;
  for (int64 end = weights; end - weight > 1;) {
    const int64 middle = (weight + end) / 2;
    (first_tiles[middle] <= tile ? weight : end) = middle;
  }
  return weight;
}

// A stretch of one weight. `addresses` has four for each weight: its own, its gradient's, `exp_avg`'s and
// `exp_avg_sq`'s. `first_tiles` has each weight's first tile, and then the total.
template <class T, class Grad>
struct Tile {
  int64 start;
  int64 length;
  T* params;
  const Grad* grads;
  T* exp_avgs;
  T* exp_avg_sqs;

  INLINE Tile(const int64* addresses, const int64* lengths, const int64* first_tiles, int64 weights, int64 tile_length,
              int64 index) {
    const int64 weight = weight_of_tile(first_tiles, weights, index);
    start = (index - first_tiles[weight]) * tile_length;
    length = lengths[weight] - start < tile_length ? lengths[weight] - start : tile_length;
    params = reinterpret_cast<T*>(addresses[4 * weight]) + start;
    grads = reinterpret_cast<const Grad*>(addresses[4 * weight + 1]) + start;
    exp_avgs = reinterpret_cast<T*>(addresses[4 * weight + 2]) + start;
    exp_avg_sqs = reinterpret_cast<T*>(addresses[4 * weight + 3]) + start;
  }
};

// With `kRounded` the tensors are in bf16, and element `i` gets `noise[i % noise_length]`.
template <class T, class Grad, bool kRounded>
KERNEL adamw(const int64* addresses, const int64* lengths, const int64* first_tiles, int64 weights, int64 tile_length,
             const uint32* noise, int64 noise_length, const float* grad_scale, float decay_factor, float beta1_complement,
             float beta2, float beta2_complement, float bias_correction2_rsqrt, float epsilon, float step_size) {
  const float divisor = *grad_scale;
  for (int64 index = blockIdx.x; index < first_tiles[weights]; index += gridDim.x) {
    const Tile<T, Grad> tile(addresses, lengths, first_tiles, weights, tile_length, index);
    const uint32* const tile_noise = kRounded ? noise + tile.start % noise_length : nullptr;
    FOR_EACH_VECTOR_OF_ROW(at, tile.length) {
      const int64 count = tile.length - at;
      const Floats grad = load(tile.grads + at, count);
      const Vector<uint32> bits = kRounded ? load_vector(tile_noise + at, count) : Vector<uint32>{};
      Floats param = load(tile.params + at, count);
      Floats exp_avg = load(tile.exp_avgs + at, count);
      Floats exp_avg_sq = load(tile.exp_avg_sqs + at, count);
      FOR_EACH_LANE(lane) {
        const float unscaled = grad[lane] / divisor;
        exp_avg[lane] += beta1_complement * (unscaled - exp_avg[lane]);
        exp_avg_sq[lane] = exp_avg_sq[lane] * beta2 + beta2_complement * unscaled * unscaled;
        const float denominator = sqrtf(exp_avg_sq[lane]) * bias_correction2_rsqrt + epsilon;
        param[lane] = param[lane] * decay_factor - step_size * exp_avg[lane] / denominator;
      }
      if constexpr (kRounded) {
        store_rounded(tile.params + at, count, param, bits);
        store_rounded(tile.exp_avgs + at, count, exp_avg, bits);
        store_rounded(tile.exp_avg_sqs + at, count, exp_avg_sq, bits);
      } else {
        store(tile.params + at, count, param);
        store(tile.exp_avgs + at, count, exp_avg);
        store(tile.exp_avg_sqs + at, count, exp_avg_sq);
      }
    }
  }
}
