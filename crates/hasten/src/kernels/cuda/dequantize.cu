// From quantised weights to floats, in one pass. `precision/quantization.rs` describes the blocks, which are whole words.

constexpr int kBlockColumns = 64;

// The 8 bytes that start at this word.
INLINE Vector<uint8> load_codes(const uint32* words) {
  const uint32 first = words[0];
  const uint32 second = words[1];
  Vector<uint8> codes;
  FOR_EACH_LANE(lane) codes.lanes[lane] = (lane < 4 ? first : second) >> lane % 4 * 8;
  return codes;
}

template <int kCodeBits>
INLINE const uint32* block_at(const uint8* stored, Place place, int64 width) {
  constexpr int kBlockWords = 1 + kBlockColumns * kCodeBits / 32;
  const int64 blocks_in_row = (width + kBlockColumns - 1) / kBlockColumns;
  return reinterpret_cast<const uint32*>(stored) + (place.row * blocks_in_row + place.column / kBlockColumns) * kBlockWords;
}

template <class T>
KERNEL dequantize_int8(const uint8* stored, T* output, int64 rows, int64 width) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const Place place(item, width);
    const uint32* const block = block_at<8>(stored, place, width);
    const float scale = __uint_as_float(block[0]);
    const Vector<uint8> codes = load_codes(block + 1 + place.column % kBlockColumns / 4);
    Floats weights;
    FOR_EACH_LANE(lane) weights[lane] = static_cast<signed char>(codes.lanes[lane]) * scale;
    store(output + place.row * width + place.column, width - place.column, weights);
  }
}

// `level_pairs` has the two levels of each byte, so the first 16 pairs start with the 16 levels.
template <class T>
KERNEL dequantize_nf4(const uint8* stored, const float* level_pairs, T* output, int64 rows, int64 width) {
  // In shared memory, because the threads of a warp look up different levels at once.
  __shared__ float levels[16];
  for (uint32 code = threadIdx.x; code < 16; code += blockDim.x) levels[code] = level_pairs[2 * code];
  __syncthreads();

  constexpr int kHalf = kBlockColumns / 2;
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const Place place(item, width);
    const uint32* const block = block_at<4>(stored, place, width);
    const float scale = __uint_as_float(block[0]);
    const Vector<uint8> codes = load_codes(block + 1 + place.column % kHalf / 4);
    const int shift = place.column % kBlockColumns < kHalf ? 0 : 4;
    Floats weights;
    FOR_EACH_LANE(lane) weights[lane] = levels[codes.lanes[lane] >> shift & 15] * scale;
    store(output + place.row * width + place.column, width - place.column, weights);
  }
}
