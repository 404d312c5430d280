// RMSNorm with the residual connection before it and the cast after it. A block takes a row at a time.
//
// Each row is read twice, the second time from the cache, so that no width needs more registers than another.

// `sum = input + branch`, and `output = sum / rms(sum) * (weight + weight_offset)`. With no `branch` there is no `sum`.
template <class Input, class Weight, class Output>
KERNEL rms_norm_forward(const Input* input, const Output* branch, const Weight* weight, Input* sum, Output* output,
                        int64 rows, int64 width, float weight_offset, float epsilon) {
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

    FOR_EACH_VECTOR_OF_ROW(column, width) {
      Floats x = load((branch ? sum : input) + start + column, width - column);
      const Floats w = load(weight + column, width - column);
      FOR_EACH_LANE(lane) x[lane] = x[lane] * inverse_rms * (w[lane] + weight_offset);
      store(output + start + column, width - column, x);
    }
  }
}

// `grad_sum` is what came back along the residual stream, and is added. It, `grad_branch` and `grad_weight_by_block`
// may be null. Each block adds up the weight's gradient in a row of its own, so there are no more blocks than rows.
template <class Input, class Weight, class Output>
KERNEL rms_norm_backward(const Input* sum, const Weight* weight, const Output* grad_output, const Input* grad_sum,
                         Input* grad_input, Output* grad_branch, float* grad_weight_by_block, int64 rows, int64 width,
                         float weight_offset, float epsilon) {
  for (int64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64 start = row * width;
    float squares = 0;
    float projection = 0;
    FOR_EACH_VECTOR_OF_ROW(column, width) {
      const Floats x = load(sum + start + column, width - column);
      const Floats grad = load(grad_output + start + column, width - column);
      const Floats w = load(weight + column, width - column);
      FOR_EACH_LANE(lane) {
        squares += x[lane] * x[lane];
        projection += grad[lane] * (w[lane] + weight_offset) * x[lane];
      }
    }
    const float inverse_rms = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    projection = block_reduce(projection, Sum()) * inverse_rms * inverse_rms / width;

    FOR_EACH_VECTOR_OF_ROW(column, width) {
      const int64 count = width - column;
      const Floats x = load(sum + start + column, count);
      const Floats grad = load(grad_output + start + column, count);
      const Floats w = load(weight + column, count);
      Floats grad_x = grad_sum ? load(grad_sum + start + column, count) : Floats{};
      FOR_EACH_LANE(lane) grad_x[lane] += (grad[lane] * (w[lane] + weight_offset) - x[lane] * projection) * inverse_rms;
      store(grad_input + start + column, count, grad_x);
      if (grad_branch) store(grad_branch + start + column, count, grad_x);
      if (grad_weight_by_block) {
        float* const totals = grad_weight_by_block + blockIdx.x * width + column;
        Floats total = row == blockIdx.x ? Floats{} : load(totals, count);
        FOR_EACH_LANE(lane) total[lane] += grad[lane] * x[lane] * inverse_rms;
        store(totals, count, total);
      }
    }
  }
}
