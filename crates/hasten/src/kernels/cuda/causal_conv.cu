// The short depthwise convolution within each sequence. `positions` has each row's position in its sequence.
//
// `taps` is `[kernel_size, channels]`, with the current token's last. A row's neighbours come from the cache.

// Writes the activation of each sum. Given `grad_output`, it writes the sum's gradient in its place. `bias` may be null.
template <class T, class Activation>
KERNEL causal_conv(const T* input, const float* taps, const float* bias, const int64* positions, const T* grad_output,
                   T* output, int64 rows, int64 channels, int64 kernel_size) {
  FOR_EACH_ITEM(item, rows * vectors_in(channels)) {
    const auto [row, column] = Place(item, channels);
    const int64 count = channels - column;
    const int64 position = positions[row];
    Floats sum = bias ? load(bias + column, count) : Floats{};
    for (int64 lag = 0; lag < kernel_size && lag <= position; ++lag) {
      const Floats x = load(input + (row - lag) * channels + column, count);
      const Floats tap = load(taps + (kernel_size - 1 - lag) * channels + column, count);
      FOR_EACH_LANE(lane) sum[lane] += x[lane] * tap[lane];
    }
    const Floats grad = grad_output ? load(grad_output + row * channels + column, count) : Floats{};
    FOR_EACH_LANE(lane) {
      const ValueAndSlope activated = Activation::at(sum[lane]);
      sum[lane] = grad_output ? grad[lane] * activated.slope : activated.value;
    }
    store(output + row * channels + column, count, sum);
  }
}

template <class T>
KERNEL causal_conv_input_gradient(const T* grad_sum, const float* taps, const int64* positions, T* grad_input, int64 rows,
                                  int64 channels, int64 kernel_size) {
  FOR_EACH_ITEM(item, rows * vectors_in(channels)) {
    const auto [row, column] = Place(item, channels);
    const int64 count = channels - column;
    Floats total{};
    for (int64 lag = 0; lag < kernel_size && row + lag < rows && lag <= positions[row + lag]; ++lag) {
      const Floats grad = load(grad_sum + (row + lag) * channels + column, count);
      const Floats tap = load(taps + (kernel_size - 1 - lag) * channels + column, count);
      FOR_EACH_LANE(lane) total[lane] += grad[lane] * tap[lane];
    }
    store(grad_input + row * channels + column, count, total);
  }
}

// `by_stretch` is `[stretches, kernel_size, channels]`: the taps' gradient from each stretch of rows.
template <class T>
KERNEL causal_conv_taps_gradient(const T* input, const T* grad_sum, const int64* positions, float* by_stretch, int64 rows,
                                 int64 channels, int64 kernel_size, int64 stretches, int64 rows_per_stretch) {
  FOR_EACH_ITEM(item, stretches * kernel_size * vectors_in(channels)) {
    const auto [stretch_and_tap, column] = Place(item, channels);
    const int64 count = channels - column;
    const int64 lag = kernel_size - 1 - uint32(stretch_and_tap) % uint32(kernel_size);
    const int64 first = uint32(stretch_and_tap) / uint32(kernel_size) * rows_per_stretch;
    Floats total{};
    for (int64 row = first; row < first + rows_per_stretch && row < rows; ++row) {
      if (lag > positions[row]) continue;
      const Floats grad = load(grad_sum + row * channels + column, count);
      const Floats x = load(input + (row - lag) * channels + column, count);
      FOR_EACH_LANE(lane) total[lane] += grad[lane] * x[lane];
    }
    store(by_stretch + stretch_and_tap * channels + column, count, total);
  }
}
