// Scaling a matrix into 8-bit floats, in two passes: its largest magnitude, and then the cast in one layout or both.

struct e4m3 {
  uint8 bits;
};

struct e5m2 {
  uint8 bits;
};

// Both stop at the format's largest number, and keep a NaN.
INLINE void convert(float value, e4m3& result) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  result.bits = pair;
#else
  result.bits = value != value ? 0x7f : sign_bit(value) << 7 | round_magnitude<3, 7>(value, 0x7e);
#endif
}

INLINE void convert(float value, e5m2& result) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  result.bits = pair;
#else
  result.bits = value != value ? 0x7f : sign_bit(value) << 7 | round_magnitude<2, 15>(value, 0x7b);
#endif
}

// Each block leaves the maximum of its own share, so nothing has to be zeroed first.
template <class T>
KERNEL absolute_maxima(const T* input, float* by_block, int64 length) {
  float largest = 0;
  FOR_EACH_ITEM(item, vectors_in(length)) {
    const int64 start = int64(item) * kLanes;
    const Floats values = load(input + start, length - start);
    FOR_EACH_LANE(lane) largest = fmaxf(largest, fabsf(values[lane]));
  }
  largest = block_reduce(largest, Max());
  if (threadIdx.x == 0) by_block[blockIdx.x] = largest;
}

constexpr int kTileSide = 128;

// Writes `scale`, and `input / scale` padded with zeros to multiples of 16: as it is, transposed, or both.
template <class T, class Fp8>
KERNEL scale_to_fp8(const T* input, const float* maxima, int64 maxima_count, float* scale, Fp8* output, Fp8* transposed,
                    int64 rows, int64 width, int64 padded_rows, int64 padded_width, float inverse_largest) {
  // The extra word spreads a column over the banks.
  __shared__ Fp8 tile[kTileSide][kTileSide + 4];
  constexpr int kTileVectors = kTileSide * kTileSide / kLanes;

  float largest = 0;
  for (int64 index = threadIdx.x; index < maxima_count; index += blockDim.x) largest = fmaxf(largest, maxima[index]);
  const float divisor = fmaxf(block_reduce(largest, Max()) * inverse_largest, 1e-30f);
  if (blockIdx.x == 0 && threadIdx.x == 0) *scale = divisor;

  const uint32 tiles_across = (padded_width + kTileSide - 1) / kTileSide;
  const uint32 tiles_down = (padded_rows + kTileSide - 1) / kTileSide;
  for (uint32 index = blockIdx.x; index < tiles_across * tiles_down; index += gridDim.x) {
    const int64 top = index / tiles_across * kTileSide;
    const int64 left = index % tiles_across * kTileSide;
    for (uint32 item = threadIdx.x; item < kTileVectors; item += blockDim.x) {
      const Place in_tile(item, kTileSide);
      const int64 row = top + in_tile.row;
      const int64 column = left + in_tile.column;
      if (row >= padded_rows || column >= padded_width) continue;
      const Floats values = row < rows && column < width ? load(input + row * width + column, width - column) : Floats{};
      Vector<Fp8> codes;
      FOR_EACH_LANE(lane) convert(values[lane] / divisor, codes.lanes[lane]);
      if (output) store_vector(output + row * padded_width + column, kLanes, codes);
      if (transposed) {
        FOR_EACH_LANE(lane) tile[in_tile.row][in_tile.column + lane] = codes.lanes[lane];
      }
    }
    if (!transposed) continue;

    __syncthreads();
    for (uint32 item = threadIdx.x; item < kTileVectors; item += blockDim.x) {
      const Place in_transposed_tile(item, kTileSide);
      const int64 row = top + in_transposed_tile.column;
      const int64 column = left + in_transposed_tile.row;
      if (row >= padded_rows || column >= padded_width) continue;
      Vector<Fp8> codes;
      FOR_EACH_LANE(lane) codes.lanes[lane] = tile[in_transposed_tile.column + lane][in_transposed_tile.row];
      store_vector(transposed + column * padded_rows + row, kLanes, codes);
    }
    __syncthreads();
  }
}
