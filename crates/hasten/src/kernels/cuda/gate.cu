// `f(gate) value`. An input's rows may lie apart, as the parts of a fused projection's output do.

template <class T, class Activation>
KERNEL gate_forward(const T* gates, int64 gate_stride, const T* values, int64 value_stride, T* output, int64 rows,
                    int64 width) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const auto [row, column] = Place(item, width);
    const Floats gate = load(gates + row * gate_stride + column, width - column);
    Floats value = load(values + row * value_stride + column, width - column);
    FOR_EACH_LANE(lane) value[lane] *= Activation::at(gate[lane]).value;
    store(output + row * width + column, width - column, value);
  }
}

// It also writes the forward pass's `output` again, unless that is null. That may be in `grad_output`'s place.
template <class T, class Activation>
KERNEL gate_backward(const T* gates, int64 gate_stride, const T* values, int64 value_stride, const T* grad_output,
                     T* grad_gates, T* grad_values, T* output, int64 rows, int64 width) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const auto [row, column] = Place(item, width);
    const Floats gate = load(gates + row * gate_stride + column, width - column);
    const Floats value = load(values + row * value_stride + column, width - column);
    const Floats grad = load(grad_output + row * width + column, width - column);
    Floats grad_gate, grad_value, gated;
    FOR_EACH_LANE(lane) {
      const ValueAndSlope activated = Activation::at(gate[lane]);
      grad_gate[lane] = grad[lane] * value[lane] * activated.slope;
      grad_value[lane] = grad[lane] * activated.value;
      gated[lane] = value[lane] * activated.value;
    }
    store(grad_gates + row * width + column, width - column, grad_gate);
    store(grad_values + row * width + column, width - column, grad_value);
    if (output) store(output + row * width + column, width - column, gated);
  }
}
