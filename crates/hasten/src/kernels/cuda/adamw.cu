// AdamW on any number of bf16 weights in one launch. It computes in 32 bits, and rounds back stochastically.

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

// `addresses` has four for each weight: its own, its gradient's, `exp_avg`'s and `exp_avg_sq`'s. The weights are cut
// into tiles, and `first_tiles` has each one's first, and then the total. Element `i` gets `noise[i % noise_length]`.
template <class Grad>
KERNEL adamw_bf16(const int64* addresses, const int64* lengths, const int64* first_tiles, int64 weights, int64 tile_length,
                  const uint32* noise, int64 noise_length, const float* grad_scale, float decay_factor, float beta1_complement,
                  float beta2, float beta2_complement, float bias_correction2_rsqrt, float epsilon, float step_size) {
  const float divisor = *grad_scale;
  for (int64 tile = blockIdx.x; tile < first_tiles[weights]; tile += gridDim.x) {
    const int64 weight = weight_of_tile(first_tiles, weights, tile);
    const int64 start = (tile - first_tiles[weight]) * tile_length;
    const int64 length = lengths[weight] - start < tile_length ? lengths[weight] - start : tile_length;
    bf16* const params = reinterpret_cast<bf16*>(addresses[4 * weight]) + start;
    const Grad* const grads = reinterpret_cast<const Grad*>(addresses[4 * weight + 1]) + start;
    bf16* const exp_avgs = reinterpret_cast<bf16*>(addresses[4 * weight + 2]) + start;
    bf16* const exp_avg_sqs = reinterpret_cast<bf16*>(addresses[4 * weight + 3]) + start;
    const uint32* const tile_noise = noise + start % noise_length;

    FOR_EACH_VECTOR_OF_ROW(at, length) {
      const int64 count = length - at;
      const Floats grad = load(grads + at, count);
      const Vector<uint32> bits = load_vector(tile_noise + at, count);
      Floats param = load(params + at, count);
      Floats exp_avg = load(exp_avgs + at, count);
      Floats exp_avg_sq = load(exp_avg_sqs + at, count);
      FOR_EACH_LANE(lane) {
        const float unscaled = grad[lane] / divisor;
        exp_avg[lane] += beta1_complement * (unscaled - exp_avg[lane]);
        exp_avg_sq[lane] = exp_avg_sq[lane] * beta2 + beta2_complement * unscaled * unscaled;
        const float denominator = sqrtf(exp_avg_sq[lane]) * bias_correction2_rsqrt + epsilon;
        param[lane] = param[lane] * decay_factor - step_size * exp_avg[lane] / denominator;
      }
      store_rounded(params + at, count, param, bits);
      store_rounded(exp_avgs + at, count, exp_avg, bits);
      store_rounded(exp_avg_sqs + at, count, exp_avg_sq, bits);
    }
  }
}
