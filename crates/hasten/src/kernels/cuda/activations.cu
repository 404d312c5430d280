// Activation functions with their derivatives, as template arguments of the kernels that apply one.

struct ValueAndSlope {
  float value;
  float slope;
};

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct Identity {
  static INLINE ValueAndSlope at(float x) { return {x, 1}; }
};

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
