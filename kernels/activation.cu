// Activations, alone or times a second input. `ops/activation/curve.rs` has the same formulas.
#include "rows.cuh"

enum class Shape : u32 { Gelu, GeluTanh, Relu, ReluSquared, Relu6, Silu, Sigmoid, HardSigmoid, HardSwish, Mish, Elu, LeakyRelu, Softplus };

struct Curve {
  Shape shape;
  f32 parameter;
};
static_assert(sizeof(Curve) == 8);

struct Point {
  f32 value, slope;
};

// The sigmoid, and its slope.
INLINE Point sigmoid(f32 x) {
  const f32 power = power_of_e(-fabsf(x)), large = __fdividef(1, 1 + power), small = power * large;
  return {x < 0 ? small : large, small * large};
}

// x times a function of x.
INLINE Point times(f32 x, Point factor) { return {x * factor.value, fmaf(x, factor.slope, factor.value)}; }

INLINE Point normal_distribution(f32 x) {
  const f32 t = __fdividef(1, fmaf(fabsf(x), 0.3275911f * 0.70710678f, 1)), bell = power_of_e(-0.5f * x * x);
  const f32 series = fmaf(fmaf(fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
  const f32 tail = 0.5f * series * t * bell;
  return {x < 0 ? tail : 1 - tail, 0.39894228f * bell};
}

INLINE Point hard_sigmoid(f32 x) {
  return x <= -3 ? Point{0, 0} : x >= 3 ? Point{1, 0} : Point{(x + 3) * (1.0f / 6), 1.0f / 6};
}

template <Shape SHAPE> INLINE Point evaluate(f32 x, f32 parameter) {
  if constexpr (SHAPE == Shape::Gelu) return times(x, normal_distribution(x));
  if constexpr (SHAPE == Shape::GeluTanh) {
    const f32 square = fminf(x * x, 1e4f);
    const Point gate = sigmoid(1.59576912f * x * fmaf(0.044715f, square, 1));
    return times(x, {gate.value, gate.slope * 1.59576912f * fmaf(3 * 0.044715f, square, 1)});
  }
  if constexpr (SHAPE == Shape::Relu) return x <= 0 ? Point{0, 0} : Point{x, 1};
  if constexpr (SHAPE == Shape::ReluSquared) return x <= 0 ? Point{0, 0} : Point{x * x, 2 * x};
  if constexpr (SHAPE == Shape::Relu6) return x <= 0 ? Point{0, 0} : x >= 6 ? Point{6, 0} : Point{x, 1};
  if constexpr (SHAPE == Shape::Silu) return times(x, sigmoid(x));
  if constexpr (SHAPE == Shape::Sigmoid) return sigmoid(x);
  if constexpr (SHAPE == Shape::HardSigmoid) return hard_sigmoid(x);
  if constexpr (SHAPE == Shape::HardSwish) return times(x, hard_sigmoid(x));
  if constexpr (SHAPE == Shape::Mish) {
    const f32 power = power_of_e(fminf(x, 20)), n = power * (power + 2), share = __fdividef(1, n + 2);
    return times(x, {n * share, x > 20 ? 0 : 4 * power * share * (power + 1) * share});
  }
  if constexpr (SHAPE == Shape::Elu) return x > 0 ? Point{x, 1} : Point{parameter * (power_of_e(x) - 1), parameter * power_of_e(x)};
  if constexpr (SHAPE == Shape::LeakyRelu) return x > 0 ? Point{x, 1} : Point{parameter * x, parameter};
  if constexpr (SHAPE == Shape::Softplus) return {fmaxf(x, 0) + log1pf(power_of_e(-fabsf(x))), sigmoid(x).value};
}

// One branch for the whole packet.
template <typename T> INLINE void evaluate(Curve curve, Packet<T> x, Point (&points)[Packet<T>::LANES]) {
#define CASE(NAME)                                                                                \
  case Shape::NAME:                                                                               \
    UNROLL for (u32 lane = 0; lane < x.LANES; lane++)                                             \
      points[lane] = evaluate<Shape::NAME>(widen(x.lane[lane]), curve.parameter);                 \
    break;
  switch (curve.shape) {
    CASE(Gelu) CASE(GeluTanh) CASE(Relu) CASE(ReluSquared) CASE(Relu6) CASE(Silu)
    CASE(Sigmoid) CASE(HardSigmoid) CASE(HardSwish) CASE(Mish) CASE(Elu) CASE(LeakyRelu) CASE(Softplus)
  }
#undef CASE
}

template <typename T> INLINE void forward(u64 rows, u64 width, Curve curve, Rows<T> x, Rows<T> up, T *output) {
  const Spot<T> spot(width);
  if (spot.row >= rows) return;
  const auto factors = up.data ? read(up.row(spot.row), spot.slot) : Packet<T>{};
  Point points[Packet<T>::LANES];
  evaluate(curve, read(x.row(spot.row), spot.slot), points);
  write(output + spot.row * width, spot.slot,
        [&](u32 lane) { return points[lane].value * (up.data ? widen(factors.lane[lane]) : 1); });
}

// A gradient that is not wanted is null. The rows of both are `pitch` apart.
template <typename T>
INLINE void backward(u64 rows, u64 width, Curve curve, Rows<T> x, Rows<T> up, Rows<T> grad, T *grad_x, T *grad_up, u64 pitch) {
  const Spot<T> spot(width);
  if (spot.row >= rows) return;
  const auto g = read(grad.row(spot.row), spot.slot);
  const auto factors = up.data && grad_x ? read(up.row(spot.row), spot.slot) : Packet<T>{};
  Point points[Packet<T>::LANES];
  evaluate(curve, read(x.row(spot.row), spot.slot), points);
  if (grad_x)
    write(grad_x + spot.row * pitch, spot.slot, [&](u32 lane) {
      return points[lane].slope * (up.data ? widen(factors.lane[lane]) : 1) * widen(g.lane[lane]);
    });
  if (grad_up) write(grad_up + spot.row * pitch, spot.slot, [&](u32 lane) { return points[lane].value * widen(g.lane[lane]); });
}

#define ACTIVATION(T)                                                                                         \
  KERNEL activation_##T(u64 rows, u64 width, Curve curve, Rows<T> x, Rows<T> up, T *output) {                 \
    forward(rows, width, curve, x, up, output);                                                               \
  }                                                                                                           \
  KERNEL activation_backward_##T(u64 rows, u64 width, Curve curve, Rows<T> x, Rows<T> up, Rows<T> grad,       \
                                 T *grad_x, T *grad_up, u64 pitch) {                                          \
    backward(rows, width, curve, x, up, grad, grad_x, grad_up, pitch);                                        \
  }
FOR_EACH_NARROW_FLOAT(ACTIVATION)
