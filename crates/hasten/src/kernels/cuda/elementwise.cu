// The gate, rotary positions and dropout. An input's rows may lie apart, as the parts of a fused projection's output do.

struct ValueAndSlope {
  float value;
  float slope;
};

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct Relu {
  static INLINE ValueAndSlope at(float x) { return {x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f}; }
};

struct Silu {
  static INLINE ValueAndSlope at(float x) {
    const float ratio = sigmoid(x);
    return {x * ratio, ratio * (1 + x * (1 - ratio))};
  }
};

struct Gelu {
  static INLINE ValueAndSlope at(float x) {
    constexpr float kInverseSqrt2 = 0.70710678f;
    constexpr float kInverseSqrt2Pi = 0.39894228f;
    const float ratio = 0.5f * (1 + erff(x * kInverseSqrt2));
    return {x * ratio, ratio + x * kInverseSqrt2Pi * expf(-0.5f * x * x)};
  }
};

struct GeluTanh {
  static INLINE ValueAndSlope at(float x) {
    // (1 + tanh(y)) / 2 is sigmoid(2 y).
    constexpr float kLinear = 2 * 0.79788456f;
    constexpr float kCubic = kLinear * 0.044715f;
    const float ratio = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * ratio, ratio + x * ratio * (1 - ratio) * (kLinear + 3 * kCubic * x * x)};
  }
};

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

template <class T, class Activation>
KERNEL gate_backward(const T* gates, int64 gate_stride, const T* values, int64 value_stride, const T* grad_output,
                     T* grad_gates, T* grad_values, int64 rows, int64 width) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const auto [row, column] = Place(item, width);
    const Floats gate = load(gates + row * gate_stride + column, width - column);
    const Floats value = load(values + row * value_stride + column, width - column);
    const Floats grad = load(grad_output + row * width + column, width - column);
    Floats grad_gate, grad_value;
    FOR_EACH_LANE(lane) {
      const ValueAndSlope activated = Activation::at(gate[lane]);
      grad_gate[lane] = grad[lane] * value[lane] * activated.slope;
      grad_value[lane] = grad[lane] * activated.value;
    }
    store(grad_gates + row * width + column, width - column, grad_gate);
    store(grad_values + row * width + column, width - column, grad_value);
  }
}

// Turns feature `i` of each head with feature `i + pairs`, and copies any later ones. `direction` is -1 in backward.
template <class T>
KERNEL rotate(const T* input, int64 token_stride, const float* cosines, const float* sines, T* output, int64 tokens,
              int64 heads, int64 head_dim, int64 pairs, float direction) {
  FOR_EACH_ITEM(item, tokens * heads * vectors_in(pairs)) {
    const auto [row, column] = Place(item, pairs);
    const int64 token = uint32(row) / uint32(heads);
    const T* const head = input + token * token_stride + (row - token * heads) * head_dim;
    T* const turned = output + row * head_dim;

    const int64 count = pairs - column;
    const Floats cosine = load(cosines + token * pairs + column, count);
    const Floats sine = load(sines + token * pairs + column, count);
    const Floats first = load(head + column, count);
    const Floats second = load(head + pairs + column, count);
    Floats new_first, new_second;
    FOR_EACH_LANE(lane) {
      new_first[lane] = first[lane] * cosine[lane] - second[lane] * sine[lane] * direction;
      new_second[lane] = second[lane] * cosine[lane] + first[lane] * sine[lane] * direction;
    }
    store(turned + column, count, new_first);
    store(turned + pairs + column, count, new_second);

    for (int64 rest = 2 * pairs + column; rest < head_dim; rest += vectors_in(pairs) * kLanes) {
      store_vector(turned + rest, head_dim - rest, load_vector(head + rest, head_dim - rest));
    }
  }
}

// An element is dropped if the wrapping product of its keys is below the threshold. Backward is the same call.
template <class T>
KERNEL dropout(const T* input, const uint32* row_keys, const uint32* column_keys, T* output, int64 rows, int64 width,
               int64 site_key, int64 threshold, float factor) {
  FOR_EACH_ITEM(item, rows * vectors_in(width)) {
    const auto [row, column] = Place(item, width);
    const uint32 row_key = row_keys[row] * uint32(site_key);
    const Vector<uint32> keys = load_vector(column_keys + column, width - column);
    Floats values = load(input + row * width + column, width - column);
    FOR_EACH_LANE(lane) values[lane] *= int(row_key * keys.lanes[lane]) < int(threshold) ? 0 : factor;
    store(output + row * width + column, width - column, values);
  }
}
