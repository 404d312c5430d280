// AdamW on moments of a byte each, for any number of weights in one launch. `optim/codes.rs` defines the codes.

using int8 = signed char;

// `NoiseTable::PERIOD`.
constexpr int kNoisePeriod = 8191;

constexpr float kMaxGradient = 32768.0f;
constexpr int kSquareNoiseBits = 21;
constexpr int kCoarseBits = 3;
constexpr int kMinSquare = (127 - 88) << 23;
constexpr int kMaxSquare = (127 + 30) << 23;
constexpr int kFineStart = (127 - 56) << 23;
constexpr int kFineEnd = 127 << 23;
constexpr int kFineStartCode = (kFineStart - kMinSquare) >> (kSquareNoiseBits + kCoarseBits);
constexpr int kFineCodes = (kFineEnd - kFineStart) >> kSquareNoiseBits;
constexpr int kMeanNoiseBits = 19;
constexpr float kRatioOffset = 0.0625f;
constexpr int kZeroRatio = (127 - 4) << 23;
constexpr int kMaxRatioCode = 127;

// A NaN stays one.
template <class T>
INLINE T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

INLINE int encode_square(float exp_avg_sq, uint32 noise) {
  const int bits = clamped(int(__float_as_uint(exp_avg_sq)), kMinSquare, kMaxSquare);
  const int fine_part = clamped(bits, kFineStart, kFineEnd) - kFineStart;
  const int coarse_part = (bits - kMinSquare - fine_part) >> kCoarseBits;
  return (coarse_part + fine_part + noise) >> kSquareNoiseBits;
}

INLINE float decode_square(int code) {
  const int fine_steps = clamped(code - kFineStartCode, 0, kFineCodes);
  const int steps = ((code - fine_steps) << kCoarseBits) + fine_steps;
  return __uint_as_float(kMinSquare + (steps << kSquareNoiseBits));
}

INLINE int encode_ratio(float ratio, uint32 noise) {
  const uint32 bits = __float_as_uint(fabsf(ratio) + kRatioOffset) - kZeroRatio;
  const int magnitude = clamped(int((bits + noise) >> kMeanNoiseBits), 0, kMaxRatioCode);
  return ratio < 0 ? -magnitude : magnitude;
}

INLINE float decode_ratio(int code) {
  const float magnitude = __uint_as_float(kZeroRatio + ((code < 0 ? -code : code) << kMeanNoiseBits)) - kRatioOffset;
  return code < 0 ? -magnitude : magnitude;
}

// An fp32 weight needs no rounding. `adamw.cu` has the one for bf16.
INLINE void store_rounded(float* address, int64 count, const Floats& values, const Vector<uint32>&) {
  store(address, count, values);
}

// Walks through the columns of the noise that neighbouring elements take. `positions` has the fields of `Positions`.
struct NoiseColumn {
  int64 run;
  int64 left_in_run;
  int gap;
  int column;

  INLINE NoiseColumn(const int64* positions, int64 element) : run(positions[2]), gap(positions[3] % kNoisePeriod) {
    const int64 index = positions[0] + element;
    const int64 runs_before = index / run;
    left_in_run = (runs_before + 1) * run - index;
    column = (positions[1] + index + runs_before * gap) % kNoisePeriod;
  }

  INLINE void advance() {
    ++column;
    left_in_run -= 1;
    if (left_in_run == 0) {
      left_in_run = run;
      column += gap;
    }
    if (column >= kNoisePeriod) column -= kNoisePeriod;
  }
};

// `addresses` has four for each weight: its own, its gradient's and its codes'. `layouts` has five: its length, and its
// positions. The weights are cut into tiles, and `first_tiles` has each one's first, and then the total.
template <class Param, class Grad>
KERNEL adamw_8bit(const int64* addresses, const int64* layouts, const int64* first_tiles, int64 weights, int64 tile_length,
                  const uint32* noise, const float* grad_scale, float decay_factor, float old_mean_share, float grad_share,
                  float old_square_share, float square_share, float epsilon, float lr) {
  const float divisor = *grad_scale;
  for (int64 tile = blockIdx.x; tile < first_tiles[weights]; tile += gridDim.x) {
    const int64 weight = weight_of_tile(first_tiles, weights, tile);
    const int64* const layout = layouts + 5 * weight;
    const int64 start = (tile - first_tiles[weight]) * tile_length;
    const int64 length = layout[0] - start < tile_length ? layout[0] - start : tile_length;
    Param* const params = reinterpret_cast<Param*>(addresses[4 * weight]) + start;
    const Grad* const grads = reinterpret_cast<const Grad*>(addresses[4 * weight + 1]) + start;
    int8* const mean_codes = reinterpret_cast<int8*>(addresses[4 * weight + 2]) + start;
    uint8* const square_codes = reinterpret_cast<uint8*>(addresses[4 * weight + 3]) + start;

    FOR_EACH_VECTOR_OF_ROW(at, length) {
      const int64 count = length - at;
      NoiseColumn place(layout + 1, start + at);
      const Floats grad = load(grads + at, count);
      Floats param = load(params + at, count);
      Vector<int8> mean_code = load_vector(mean_codes + at, count);
      Vector<uint8> square_code = load_vector(square_codes + at, count);
      Vector<uint32> param_noise;
      FOR_EACH_LANE(lane) {
        float exp_avg_sq = decode_square(square_code.lanes[lane]);
        float exp_avg = decode_ratio(mean_code.lanes[lane]) * sqrtf(exp_avg_sq);

        const float unscaled = clamped(grad[lane] / divisor, -kMaxGradient, kMaxGradient);
        exp_avg = exp_avg * old_mean_share + unscaled * grad_share;
        exp_avg_sq = exp_avg_sq * old_square_share + unscaled * unscaled * square_share;
        param[lane] = param[lane] * decay_factor - exp_avg / (sqrtf(exp_avg_sq) + epsilon) * lr;

        const int new_square_code = encode_square(exp_avg_sq, noise[kNoisePeriod + place.column]);
        square_code.lanes[lane] = new_square_code;
        mean_code.lanes[lane] = encode_ratio(exp_avg / sqrtf(decode_square(new_square_code)), noise[place.column]);
        param_noise.lanes[lane] = noise[2 * kNoisePeriod + place.column];
        place.advance();
      }
      store_rounded(params + at, count, param, param_noise);
      store_vector(mean_codes + at, count, mean_code);
      store_vector(square_codes + at, count, square_code);
    }
  }
}
