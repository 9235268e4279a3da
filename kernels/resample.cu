// Pooling and upsampling. `ops/resample/mod.rs` has the same spans.
#include "common.cuh"

enum class Method : u64 { Largest, Mean, Nearest, Linear, LinearAligned };

struct Span {
  u64 first, len;
  f32 first_weight, other_weight;

  INLINE f32 weight(u64 source) const { return source == first ? first_weight : other_weight; }
};

struct Axis {
  u64 source, target, window, stride, padding;

  INLINE Span between(u64 numerator, u64 denominator) const {
    const u64 first = numerator / denominator;
    if (first + 1 >= source) return {source - 1, 1, 1, 1};
    const f32 share = f32(numerator - first * denominator) / f32(denominator);
    return {first, 2, 1 - share, share};
  }

  INLINE Span span(Method method, u64 index) const {
    if (method == Method::Nearest) return {min(u64(f32(index) * (f32(source) / f32(target))), source - 1), 1, 1, 1};
    if (method == Method::Linear) return between(max(source * (2 * index + 1), target) - target, 2 * target);
    if (method == Method::LinearAligned) return between((source - 1) * index, max(target - 1, 1ull));
    const u64 first = max(index * stride, padding) - padding;
    return {first, min(source, index * stride + window - padding) - first, 1 / f32(window), 1 / f32(window)};
  }

  // The first output whose span ends after `pixel`. Neither end of a span ever moves back.
  INLINE u64 first_reaching(Method method, u64 pixel) const {
    u64 low = 0;
    ROLLED for (u64 high = target; low < high;) {
      const u64 middle = (low + high) / 2;
      const Span sources = span(method, middle);
      if (sources.first + sources.len > pixel) high = middle;
      else low = middle + 1;
    }
    return low;
  }
};

struct Resample {
  Method method;
  u64 planes;
  Axis down, across;
};

template <typename T> INLINE void forward(const Resample &op, const T *x, T *output, u64 *sources) {
  const u64 row = thread_index() / op.across.target, plane = row / op.down.target;
  if (plane >= op.planes) return;
  const Span down = op.down.span(op.method, row % op.down.target);
  const Span across = op.across.span(op.method, thread_index() % op.across.target);
  const auto index = [&](u64 top, u64 left) { return (plane * op.down.source + top) * op.across.source + left; };
  u64 best = index(down.first, across.first);
  f32 result = op.method == Method::Largest ? -INFINITY : 0;
  for (u64 top = down.first; top < down.first + down.len; top++)
    for (u64 left = across.first; left < across.first + across.len; left++) {
      const f32 value = widen(x[index(top, left)]);
      if (op.method != Method::Largest) result += value * (down.weight(top) * across.weight(left));
      else if (value > result || isnan(value)) result = value, best = index(top, left);
    }
  if (output) output[thread_index()] = narrow<T>(result);
  else sources[thread_index()] = best;
}

template <typename T> INLINE void backward(const Resample &op, const T *grad, const u64 *sources, T *grad_x) {
  const u64 row = thread_index() / op.across.source, plane = row / op.down.source;
  if (plane >= op.planes) return;
  const u64 top = row % op.down.source, left = thread_index() % op.across.source;
  const u64 first_x = op.across.first_reaching(op.method, left);
  f32 sum = 0;
  for (u64 y = op.down.first_reaching(op.method, top); y < op.down.target; y++) {
    const Span down = op.down.span(op.method, y);
    if (down.first > top) break;
    for (u64 x = first_x; x < op.across.target; x++) {
      const Span across = op.across.span(op.method, x);
      if (across.first > left) break;
      const u64 at = (plane * op.down.target + y) * op.across.target + x;
      if (!sources) sum += widen(grad[at]) * (down.weight(top) * across.weight(left));
      else if (sources[at] == thread_index()) sum += widen(grad[at]);
    }
  }
  grad_x[thread_index()] = narrow<T>(sum);
}

#define RESAMPLE(T)                                                                                      \
  KERNEL resample_##T(Resample op, const T *x, T *output, u64 *sources) { forward(op, x, output, sources); } \
  KERNEL resample_backward_##T(Resample op, const T *grad, const u64 *sources, T *grad_x) {              \
    backward(op, grad, sources, grad_x);                                                                 \
  }
FOR_EACH_NARROW_FLOAT(RESAMPLE)
