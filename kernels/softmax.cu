// Softmax and its logarithm, along rows.
#include "rows.cuh"

template <typename T> INLINE void forward(Teams teams, bool logarithm, Rows<T> input, T *output) {
  const Share<T> share(teams);
  const Held<T> x(input, share);
  f32 largest = -INFINITY, total = 0;
  share.for_each([&](Slot slot) {
    const auto values = x[slot];
    for_each_lane<T>(slot, [&](u32 lane) { largest = fmaxf(largest, widen(values.lane[lane])); });
  });
  largest = share.max(largest);
  share.for_each([&](Slot slot) {
    const auto values = x[slot];
    for_each_lane<T>(slot, [&](u32 lane) { total += power_of_e(widen(values.lane[lane]) - largest); });
  });
  total = share.sum(total);
  const f32 normaliser = logarithm ? logf(total) : 1 / total;
  share.for_each([&](Slot slot) {
    const auto values = x[slot];
    write(output + share.row * teams.width, slot, [&](u32 lane) {
      const f32 shifted = widen(values.lane[lane]) - largest;
      return logarithm ? shifted - normaliser : power_of_e(shifted) * normaliser;
    });
  });
}

template <typename T> INLINE void backward(Teams teams, bool logarithm, Rows<T> output, Rows<T> upstream, T *grad_x) {
  const Share<T> share(teams);
  const Held<T> y(output, share), grad(upstream, share);
  f32 total = 0;
  share.for_each([&](Slot slot) {
    // Lanes past the end hold zeros.
    const auto values = y[slot], g = grad[slot];
    UNROLL for (u32 lane = 0; lane < share.LANES; lane++)
      total = fmaf(widen(g.lane[lane]), logarithm ? 1 : widen(values.lane[lane]), total);
  });
  total = share.sum(total);
  share.for_each([&](Slot slot) {
    const auto values = y[slot], g = grad[slot];
    write(grad_x + share.row * teams.width, slot, [&](u32 lane) {
      const f32 value = widen(values.lane[lane]), given = widen(g.lane[lane]);
      return logarithm ? given - power_of_e(value) * total : value * (given - total);
    });
  });
}

#define SOFTMAX(T)                                                                                       \
  TEAM_KERNEL softmax_##T(Teams teams, u32 logarithm, Rows<T> x, T *output) {                            \
    forward(teams, logarithm, x, output);                                                                \
  }                                                                                                      \
  TEAM_KERNEL softmax_backward_##T(Teams teams, u32 logarithm, Rows<T> output, Rows<T> grad, T *grad_x) { \
    backward(teams, logarithm, output, grad, grad_x);                                                    \
  }
FOR_EACH_NARROW_FLOAT(SOFTMAX)
