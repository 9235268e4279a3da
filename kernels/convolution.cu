// Convolutions. `ops/convolution/geometry.rs` explains a pass.
#include "planes.cuh"
#include "reduce.cuh"

constexpr u32 WEIGHT_THREADS = 128;

struct Sweep {
  u64 count, taps, source, step;
  i64 first_read, read_step;
  u64 kernel, first_tap, tap_step, target, first_place, place_step;

  // Padding before the source wraps round, so all padding is at `source` or past it.
  INLINE u64 read(u64 place, u64 tap) const { return first_read + tap * read_step + place * step; }
};

struct Place {
  u64 item, y, x;
};

struct Pass {
  u64 batch, groups, inputs, outputs, input_stride, output_stride;
  Sweep down, across;

  INLINE u64 taps() const { return down.taps * across.taps; }
  INLINE u64 places() const { return down.count * across.count; }

  INLINE Place place(u64 index) const {
    const u64 row = index / across.count;
    return {row / down.count, row % down.count, index % across.count};
  }

  INLINE u64 source_area() const { return down.source * across.source; }
  INLINE u64 target_area() const { return down.target * across.target; }

  // Where a tap reads, or null in the padding. Channels are counted over all groups.
  template <typename T> INLINE const T *read(const T *source, Place at, u64 channel, u64 tap_y, u64 tap_x) const {
    const u64 y = down.read(at.y, tap_y), x = across.read(at.x, tap_x);
    if (y >= down.source || x >= across.source) return nullptr;
    return source + ((at.item * groups * inputs + channel) * down.source + y) * across.source + x;
  }

  INLINE u64 first_weight(u64 channel) const { return channel / outputs * inputs * outputs + channel % outputs * output_stride; }

  INLINE u64 weight(u64 first, u64 input, u64 tap_y, u64 tap_x) const {
    const u64 row = (first + input * input_stride) * down.kernel + down.first_tap + tap_y * down.tap_step;
    return row * across.kernel + across.first_tap + tap_x * across.tap_step;
  }

  INLINE u64 target(Place at, u64 channel) const {
    const u64 row = (at.item * groups * outputs + channel) * down.target + down.first_place + at.y * down.place_step;
    return row * across.target + across.first_place + at.x * across.place_step;
  }
};
static_assert(sizeof(Pass) == 240);

struct Places {
  u64 first, count, pitch;
};
static_assert(sizeof(Places) == 24);

// Stores a sum in each of some planes.
INLINE void store(FloatKind kind, void *target, u64 index, u64 stride, u64 left, const f32 (&sums)[PLANES]) {
  const auto as = [&](auto *first) {
    for_each_plane(left, first + index, stride, [&](u32 plane, auto &slot) { slot = sums[plane]; });
  };
  if (kind == FloatKind::F32) as(static_cast<f32 *>(target));
  else if (kind == FloatKind::F16) as(static_cast<f16 *>(target));
  else as(static_cast<bf16 *>(target));
}

// One tap's value in each of some planes, from what `Pass::read` gives.
template <typename T> struct Taps {
  T values[PLANES] = {};

  INLINE Taps(const T *first, u64 stride, u64 left) {
    if (first) for_each_plane(left, first, stride, [&](u32 plane, T value) { values[plane] = value; });
  }
};

// A thread copies one place's window from PLANES channels.
template <typename T> INLINE void unfold(const Pass &pass, Places places, const T *source, T *windows) {
  const u64 channel = thread_index() / places.pitch * PLANES, column = thread_index() % places.pitch;
  if (channel >= pass.groups * pass.inputs) return;
  const u64 left = pass.groups * pass.inputs - channel;
  const Place at = pass.place(places.first + column);
  T *next = windows + channel * pass.taps() * places.pitch + column;
  ROLLED for (u64 y = 0; y < pass.down.taps; y++)
    ROLLED for (u64 x = 0; x < pass.across.taps; x++, next += places.pitch) {
      const Taps<T> taps(column < places.count ? pass.read(source, at, channel, y, x) : nullptr, pass.source_area(), left);
      for_each_plane(left, next, pass.taps() * places.pitch, [&](u32 plane, T &slot) { slot = taps.values[plane]; });
    }
}

// A row for each output, and a column for each of the pass's terms.
template <typename T> INLINE void weights(const Pass &pass, const T *weight, T *matrix) {
  const u64 kernel = thread_index() / pass.taps(), tap = thread_index() % pass.taps(), channel = kernel / pass.inputs;
  if (channel >= pass.groups * pass.outputs) return;
  matrix[thread_index()] =
      weight[pass.weight(pass.first_weight(channel), kernel % pass.inputs, tap / pass.across.taps, tap % pass.across.taps)];
}

// A thread moves one place's sums for PLANES channels.
KERNEL convolution_place(Pass pass, Places places, const f32 *matrix, const f32 *bias, FloatKind kind, void *target) {
  const u64 channel = thread_index() / places.pitch * PLANES, column = thread_index() % places.pitch;
  if (channel >= pass.groups * pass.outputs || column >= places.count) return;
  const u64 left = pass.groups * pass.outputs - channel;
  Taps<f32> sums(matrix + channel * places.pitch + column, places.pitch, left);
  if (bias) for_each_plane(left, [&](u32 plane) { sums.values[plane] += bias[channel + plane]; });
  store(kind, target, pass.target(pass.place(places.first + column), channel), pass.target_area(), left, sums.values);
}

// A thread has one sum in each of PLANES items.
template <typename T>
INLINE void direct(const Pass &pass, const T *source, const T *weight, const f32 *bias, FloatKind kind, void *target) {
  Place at = pass.place(thread_index());
  const u64 channel = at.item % (pass.groups * pass.outputs);
  at.item = at.item / (pass.groups * pass.outputs) * PLANES;
  if (at.item >= pass.batch) return;
  const u64 first_input = channel / pass.outputs * pass.inputs, first_weight = pass.first_weight(channel);
  const u64 left = pass.batch - at.item, stride = pass.groups * pass.inputs * pass.source_area();
  f32 sums[PLANES] = {};
  ROLLED for (u64 input = 0; input < pass.inputs; input++)
    ROLLED for (u64 y = 0; y < pass.down.taps; y++)
      ROLLED for (u64 x = 0; x < pass.across.taps; x++) {
        const Taps<T> taps(pass.read(source, at, first_input + input, y, x), stride, left);
        const f32 factor = widen(weight[pass.weight(first_weight, input, y, x)]);
        UNROLL for (u32 item = 0; item < PLANES; item++) sums[item] = fmaf(widen(taps.values[item]), factor, sums[item]);
      }
  UNROLL for (u32 item = 0; item < PLANES; item++) sums[item] += bias ? bias[channel] : 0;
  store(kind, target, pass.target(at, channel), pass.groups * pass.outputs * pass.target_area(), left, sums);
}

// A block for each weight. A thread takes one place in PLANES items at a time.
template <typename T> INLINE void weigh(const Pass &pass, const T *image, const T *maps, f32 *sums) {
  const u64 kernel = blockIdx.x / pass.taps(), tap = blockIdx.x % pass.taps(), filter = kernel / pass.inputs;
  const u64 channel = filter / pass.outputs * pass.inputs + kernel % pass.inputs;
  const u64 y = tap / pass.across.taps, x = tap % pass.across.taps;
  f32 sum = 0;
  ROLLED for (u64 index = threadIdx.x; index < (pass.batch + PLANES - 1) / PLANES * pass.places(); index += WEIGHT_THREADS) {
    Place at = pass.place(index);
    at.item *= PLANES;
    const u64 left = pass.batch - at.item;
    const Taps<T> values(pass.read(image, at, channel, y, x), pass.groups * pass.inputs * pass.source_area(), left);
    const Taps<T> grads(maps + pass.target(at, filter), pass.groups * pass.outputs * pass.target_area(), left);
    UNROLL for (u32 item = 0; item < PLANES; item++) sum = fmaf(widen(values.values[item]), widen(grads.values[item]), sum);
  }
  sum = team_sum(sum, WEIGHT_THREADS);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

#define CONVOLUTION(T)                                                                                             \
  KERNEL convolution_unfold_##T(Pass pass, Places places, const T *source, T *windows) {                           \
    unfold(pass, places, source, windows);                                                                         \
  }                                                                                                                \
  KERNEL convolution_weights_##T(Pass pass, const T *weight, T *matrix) { weights(pass, weight, matrix); }         \
  KERNEL convolution_direct_##T(Pass pass, const T *source, const T *weight, const f32 *bias, FloatKind kind,      \
                                void *target) {                                                                    \
    direct(pass, source, weight, bias, kind, target);                                                              \
  }                                                                                                                \
  KERNEL convolution_weigh_##T(Pass pass, const T *image, const T *maps, f32 *sums) { weigh(pass, image, maps, sums); }
FOR_EACH_NARROW_FLOAT(CONVOLUTION)
