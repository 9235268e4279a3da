// Pooling and upsampling. `ops/resample/mod.rs` has the same spans.
#include "planes.cuh"

enum class Method : u64 { Largest, Mean, Nearest, Linear, LinearAligned };

struct Span {
  u64 first, len;
  f32 first_weight, other_weight;

  INLINE f32 weight(u32 index) const { return index ? other_weight : first_weight; }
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
    if (method <= Method::Mean) return pixel + padding < window ? 0 : (pixel + padding - window) / stride + 1;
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

  INLINE u64 source_area() const { return down.source * across.source; }
  INLINE u64 target_area() const { return down.target * across.target; }
};
static_assert(sizeof(Resample) == 96);

// A thread's pixel. It has PLANES planes from `first` on, and as many again after every `groups` such groups.
struct Pixel {
  u64 first, y, x, index;

  INLINE Pixel(u64 height, u64 width, u64 groups) {
    const u64 group = thread_index() / (height * width);
    first = group < groups ? group * PLANES : ~u64(0);
    index = thread_index() - group * height * width;
    y = index / width;
    x = index - y * width;
  }
};

// Each output is `join` over its rectangle, or with `FINDS` the pixel at which `join` last said yes.
template <bool FINDS, typename T, typename Out, typename Join>
INLINE void gather(const Resample &op, u64 groups, const T *x, Out *output, f32 start, Join join) {
  const Pixel at(op.down.target, op.across.target, groups);
  const Span down = op.down.span(op.method, at.y), across = op.across.span(op.method, at.x);
  ROLLED for (u64 first = at.first; first < op.planes; first += groups * PLANES) {
    f32 results[PLANES];
    u64 best[PLANES];
    UNROLL for (u32 plane = 0; plane < PLANES; plane++) results[plane] = start, best[plane] = down.first * op.across.source + across.first;
    ROLLED for (u32 top = 0; top < u32(down.len); top++)
      ROLLED for (u32 left = 0; left < u32(across.len); left++) {
        const u64 pixel = (down.first + top) * op.across.source + across.first + left;
        const f32 weight = down.weight(top) * across.weight(left);
        for_each_plane(op.planes - first, x + first * op.source_area() + pixel, op.source_area(), [&](u32 plane, T value) {
          if (join(results[plane], widen(value), weight)) best[plane] = pixel;
        });
      }
    for_each_plane(op.planes - first, output + first * op.target_area() + at.index, op.target_area(), [&](u32 plane, Out &slot) {
      if constexpr (FINDS) slot = best[plane];
      else slot = narrow<T>(results[plane]);
    });
  }
}

INLINE bool keep_larger(f32 &largest, f32 value, f32) {
  const bool is_larger = value > largest || isnan(value);
  largest = is_larger ? value : largest;
  return is_larger;
}

INLINE bool add_weighted(f32 &sum, f32 value, f32 weight) { return sum = fmaf(value, weight, sum), false; }

template <typename T> INLINE void forward(const Resample &op, u64 groups, const T *x, T *output) {
  if (op.method == Method::Largest) gather<false>(op, groups, x, output, -INFINITY, keep_larger);
  else gather<false>(op, groups, x, output, 0, add_weighted);
}

template <typename T> INLINE void backward(const Resample &op, u64 groups, const T *grad, const u64 *sources, T *grad_x) {
  const Pixel at(op.down.source, op.across.source, groups);
  const u64 first_y = op.down.first_reaching(op.method, at.y), first_x = op.across.first_reaching(op.method, at.x);
  ROLLED for (u64 first = at.first; first < op.planes; first += groups * PLANES) {
    f32 sums[PLANES] = {};
    ROLLED for (u64 y = first_y; y < op.down.target; y++) {
      const Span down = op.down.span(op.method, y);
      if (down.first > at.y) break;
      ROLLED for (u64 x = first_x; x < op.across.target; x++) {
        const Span across = op.across.span(op.method, x);
        if (across.first > at.x) break;
        const u64 start = first * op.target_area() + y * op.across.target + x;
        const f32 weight = down.weight(at.y - down.first) * across.weight(at.x - across.first);
        if (sources) {
          for_each_plane(op.planes - first, sources + start, op.target_area(), [&](u32 plane, const u64 &source) {
            const f32 value = widen(grad[&source - sources]);
            sums[plane] += source == at.index ? value : 0;
          });
        } else {
          for_each_plane(op.planes - first, grad + start, op.target_area(),
                         [&](u32 plane, T value) { add_weighted(sums[plane], widen(value), weight); });
        }
      }
    }
    for_each_plane(op.planes - first, grad_x + first * op.source_area() + at.index, op.source_area(),
                   [&](u32 plane, T &slot) { slot = narrow<T>(sums[plane]); });
  }
}

#define RESAMPLE(T)                                                                                      \
  KERNEL resample_##T(Resample op, u64 groups, const T *x, T *output) { forward(op, groups, x, output); } \
  KERNEL resample_sources_##T(Resample op, u64 groups, const T *x, u64 *sources) {                       \
    gather<true>(op, groups, x, sources, -INFINITY, keep_larger);                                        \
  }                                                                                                      \
  KERNEL resample_backward_##T(Resample op, u64 groups, const T *grad, const u64 *sources, T *grad_x) {  \
    backward(op, groups, grad, sources, grad_x);                                                         \
  }
FOR_EACH_NARROW_FLOAT(RESAMPLE)
