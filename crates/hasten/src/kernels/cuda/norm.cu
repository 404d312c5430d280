// RMSNorm with the residual connection before it and the cast after it. A block takes a row at a time.
//
// Each row is read twice, the second time from the cache, so that no width needs more registers than another.

// Backward can divide a bf16 output by its weight, which loses no more than rounding did, unless the weight is zero.
INLINE float away_from_zero(float weight) {
  constexpr float kSmallest = 0x1p-60f;
  return fabsf(weight) < kSmallest ? kSmallest : weight;
}

// `sum = input + branch`, and `output = sum / rms(sum) * (weight + weight_offset)`. With no `branch` there is no `sum`.
//
// `inverse_rms_by_row` is written for a backward pass that is to work from the output, and is otherwise null.
template <class Input, class Weight, class Output>
KERNEL rms_norm_forward(const Input* input, const Output* branch, const Weight* weight, Input* sum, Output* output,
                        float* inverse_rms_by_row, int64 rows, int64 width, float weight_offset, float epsilon) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64 start = row * width;
    float squares = 0;
    FOR_EACH_VECTOR_OF_ROW(column, width) {
      Floats x = load(input + start + column, width - column);
      if (branch) {
        const Floats added = load(branch + start + column, width - column);
        FOR_EACH_LANE(lane) x[lane] = rounded_to<Input>(x[lane] + added[lane]);
        store(sum + start + column, width - column, x);
      }
      FOR_EACH_LANE(lane) squares += x[lane] * x[lane];
    }
    const float inverse_rms = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    if (inverse_rms_by_row && threadIdx.x == 0) inverse_rms_by_row[row] = inverse_rms;

    FOR_EACH_VECTOR_OF_ROW(column, width) {
      Floats x = load((branch ? sum : input) + start + column, width - column);
      const Floats w = load(weight + column, width - column);
      FOR_EACH_LANE(lane) {
        const float scale = w[lane] + weight_offset;
        x[lane] = x[lane] * inverse_rms * (inverse_rms_by_row ? away_from_zero(scale) : scale);
      }
      store(output + start + column, width - column, x);
    }
  }
}

// `saved` is the sum, or with `kFromOutput` the output.
//
// `grad_sum` is what came back along the residual stream, and is added. It, `grad_branch` and `grad_weight_by_block`
// may be null. Each block adds up the weight's gradient in a row of its own, so there are no more blocks than rows.
template <class Input, class Weight, class Output, class Saved, bool kFromOutput>
KERNEL rms_norm_backward(const Saved* saved, const float* inverse_rms_by_row, const Weight* weight,
                         const Output* grad_output, const Input* grad_sum, Input* grad_input, Output* grad_branch,
                         float* grad_weight_by_block, int64 rows, int64 width, float weight_offset, float epsilon) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64 start = row * width;
    float squares = 0;
    float projection = 0;
    FOR_EACH_VECTOR_OF_ROW(column, width) {
      const Floats x = load(saved + start + column, width - column);
      const Floats grad = load(grad_output + start + column, width - column);
      const Floats w = load(weight + column, width - column);
      FOR_EACH_LANE(lane) {
        squares += x[lane] * x[lane];
        projection += grad[lane] * (kFromOutput ? 1 : w[lane] + weight_offset) * x[lane];
      }
    }
    const float inverse_rms = kFromOutput ? inverse_rms_by_row[row] : rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    // The mean of the output times its gradient.
    projection = block_reduce(projection, Sum()) * (kFromOutput ? 1 : inverse_rms) / width;

    FOR_EACH_VECTOR_OF_ROW(column, width) {
      const int64 count = width - column;
      const Floats grad = load(grad_output + start + column, count);
      const Floats w = load(weight + column, count);
      Floats normalized = load(saved + start + column, count);
      Floats grad_x = grad_sum ? load(grad_sum + start + column, count) : Floats{};
      FOR_EACH_LANE(lane) {
        const float scale = w[lane] + weight_offset;
        normalized[lane] = kFromOutput ? __fdividef(normalized[lane], away_from_zero(scale)) : normalized[lane] * inverse_rms;
        grad_x[lane] += (grad[lane] * scale - normalized[lane] * projection) * inverse_rms;
      }
      store(grad_input + start + column, count, grad_x);
      if (grad_branch) store(grad_branch + start + column, count, grad_x);
      if (grad_weight_by_block) {
        float* const totals = grad_weight_by_block + blockIdx.x * width + column;
        Floats total = row == blockIdx.x ? Floats{} : load(totals, count);
        FOR_EACH_LANE(lane) total[lane] += grad[lane] * normalized[lane];
        store(totals, count, total);
      }
    }
  }
}
