// Softmax cross-entropy that turns the logits into their gradient where they lie. A block takes a row at a time.

// The logits from `column` on, with any bias and any soft cap. Lanes beyond the vocabulary count for nothing.
template <class T>
INLINE Floats final_logits(const T* row, const float* bias, int64 column, int64 vocab_size, float softcap) {
  const int64 count = vocab_size - column;
  Floats logits = load(row + column, count);
  if (bias) {
    const Floats terms = load(bias + column, count);
    FOR_EACH_LANE(lane) logits[lane] += terms[lane];
  }
  if (softcap > 0) {
    FOR_EACH_LANE(lane) logits[lane] = softcap * tanhf(logits[lane] * (1 / softcap));
  }
  if (count < kLanes) {
    FOR_EACH_LANE(lane) logits[lane] = lane < count ? logits[lane] : kLowestFloat;
  }
  return logits;
}

// A `softcap` of 0 is none. A `gradient_scale` of 0 leaves the logits alone.
//
// A row whose target is `ignored` has no loss and no gradient. Any other target outside the vocabulary makes it NaN.
template <class T>
KERNEL cross_entropy(T* logits, const float* bias, const int64* targets, float* losses, int64 rows, int64 vocab_size,
                     int64 ignored, float softcap, float gradient_scale) {
  for (int64 index = blockIdx.x; index < rows; index += gridDim.x) {
    T* const row = logits + index * vocab_size;
    const int64 target = targets[index];
    if (target == ignored) {
      if (threadIdx.x == 0) losses[index] = 0;
      if (gradient_scale == 0) continue;
      FOR_EACH_VECTOR_OF_ROW(column, vocab_size) store(row + column, vocab_size - column, Floats{});
      continue;
    }
    float target_logit = __uint_as_float(0x7fc00000);
    if (threadIdx.x == 0 && target >= 0 && target < vocab_size) {
      target_logit = final_logits(row, bias, target, target + 1, softcap)[0];
    }

    // One pass gives the maximum and the sum (Milakov and Gimelshein, 2018, "Online normalizer calculation for softmax").
    float own_max = kLowestFloat;
    float own_sum = 0;
    FOR_EACH_VECTOR_OF_ROW(column, vocab_size) {
      const Floats values = final_logits(row, bias, column, vocab_size, softcap);
      float new_max = own_max;
      FOR_EACH_LANE(lane) new_max = fmaxf(new_max, values[lane]);
      float terms = 0;
      FOR_EACH_LANE(lane) terms += __expf(values[lane] - new_max);
      own_sum = own_sum * __expf(own_max - new_max) + terms;
      own_max = new_max;
    }
    const float max_logit = block_reduce(own_max, Max());
    const float sum = block_reduce(own_sum * __expf(own_max - max_logit), Sum());
    if (threadIdx.x == 0) losses[index] = logf(sum) + (max_logit - target_logit);
    if (gradient_scale == 0) continue;

    const float factor = gradient_scale / sum;
    FOR_EACH_VECTOR_OF_ROW(column, vocab_size) {
      const Floats values = final_logits(row, bias, column, vocab_size, softcap);
      const int target_lane = int(target - column);
      Floats gradient;
      FOR_EACH_LANE(lane) {
        gradient[lane] = __expf(values[lane] - max_logit) * factor - (lane == target_lane ? gradient_scale : 0);
      }
      if (softcap > 0) {
        FOR_EACH_LANE(lane) gradient[lane] *= 1 - values[lane] * values[lane] * (1 / (softcap * softcap));
      }
      store(row + column, vocab_size - column, gradient);
    }
  }
}
