// Casts to and from narrow formats. src/fp8/cast/loops.rs gives the same bits on the CPU.
//
// These take any dtype, tiling and alignment. fp8_aligned.cu has quicker ones for the usual cases.
#include "fp8_cast.cuh"
#include "fp8_tiling.cuh"

template <typename T> INLINE f32 scaled(T x, f32 scale) { return widen(x) * scale; }
template <typename T> INLINE u32 magnitude(T x) { return to_bits(widen(x)) & ~SIGN; }
template <typename T> INLINE f64 exact(T x) { return widen(x); }

// F64 is rounded to odd, so that an inexact result is never taken for a tie.
INLINE f32 scaled(f64 x, f32 scale) {
  const f64 product = x * scale;
  const f32 truncated = __double2float_rz(product);
  return from_bits(to_bits(truncated) | (truncated != product));
}
INLINE u32 magnitude(f64 x) { return to_bits(scaled(x, 1.0f)) & ~SIGN; }
INLINE f64 exact(f64 x) { return x; }

// As integers, the bits of magnitudes put NaN above every number.
template <typename T> INLINE u32 team_amax(const Teams &teams, const T (&x)[SHARE]) {
  u32 amax = 0;
#pragma unroll
  for (u32 i = 0; i < SHARE; i++) amax = max(amax, magnitude(x[i]));
  return teams.reduce_max(amax);
}

// Raises each block's entry of `amax`, which starts at zero.
template <typename T> INLINE void measure(const Teams &teams, const T *input, u32 *amax) {
  const Share<Packet<T>::LANES> share(teams);
  T x[SHARE];
  share.load(input, x);
  const u32 largest = team_amax(teams, x);
  if (share.leads_team) atomicMax(amax + share.block, largest);
}

// A thread's elements and their scales. `known` is what `measure` found, if it ran: the amax of
// the tensor for NVFP4, else that of each block.
template <typename T, u32 RUN> struct Scaled {
  Share<RUN> share;
  T x[SHARE];
  Scales scales;

  INLINE Scaled(const Teams &teams, const ScaleRule &rule, const T *input, const Outputs<T> &out, const u32 *known)
      : share(teams) {
    share.load(input, x);
    const bool two_levels = rule.kind == ScaleRule::Nvfp4;
    u32 amax = 0;
    if (known && !two_levels) amax = share.exists ? known[share.block] : 0;
    else if (rule.kind != ScaleRule::Fixed) amax = team_amax(teams, x);
    if (two_levels) {
      const f32 tensor_scale = rule.tensor_scale(from_bits(*known));
      if (out.tensor_scale && thread_index() == 0) *out.tensor_scale = tensor_scale;
      scales = rule.nvfp4(from_bits(amax), tensor_scale);
    } else {
      scales = rule.scales(from_bits(amax));
    }
    if (out.scale_inv && share.leads_block) out.scale_inv[share.block] = scales.inverse;
  }

  INLINE f32 operator[](u32 i) const { return scaled(x[i], scales.scale); }
};

#define CAST_PARAMETERS(T) const Teams teams, const Recipe recipe, const T *input, const Outputs<T> out, const u32 *known

template <typename T, u32 RUN> INLINE void encode(const Scaled<T, RUN> &x, Native format, u8 (&codes)[SHARE]) {
  u16 pairs[SHARE / 2];
#pragma unroll
  for (u32 i = 0; i < SHARE / 2; i++) pairs[i] = format.encode(x[2 * i], x[2 * i + 1]);
  memcpy(codes, pairs, SHARE);
}

INLINE void decode(const u8 (&codes)[SHARE], Native format, f32 (&decoded)[SHARE]) {
  u16 pairs[SHARE / 2];
  memcpy(pairs, codes, SHARE);
#pragma unroll
  for (u32 i = 0; i < SHARE / 2; i++) {
    const float2 pair = format.decode(pairs[i]);
    decoded[2 * i] = pair.x;
    decoded[2 * i + 1] = pair.y;
  }
}

// Values, rounded to nearest.
template <typename T> INLINE void emulate(CAST_PARAMETERS(T)) {
  const Scaled<T, Packet<T>::LANES> x(teams, recipe.rule, input, out, known);
  const Codec &codec = recipe.codec;
  Packet<f32, SHARE> decoded;
  const bool is_done = if_native(codec, [&](Native format) {
    u8 codes[SHARE];
    encode(x, format, codes);
    decode(codes, format, decoded.lane);
  });
  if (!is_done) {
#pragma unroll
    for (u32 i = 0; i < SHARE; i++) decoded.lane[i] = codec.value(codec.nearest(x[i]));
  }
  x.share.store(out.values, scale_back<T>(codec, decoded, x.scales.inverse).lane);
}

// Codes, rounded to nearest.
template <typename T> INLINE void quantize(CAST_PARAMETERS(T)) {
  const Scaled<T, SHARE> x(teams, recipe.rule, input, out, known);
  const Codec &codec = recipe.codec;
  u8 codes[SHARE];
  if (!if_native(codec, [&](Native format) { encode(x, format, codes); })) {
#pragma unroll
    for (u32 i = 0; i < SHARE; i++) codes[i] = codec.code(codec.nearest(x[i]));
  }
  x.share.store(out.codes, codes);
}

// The words of the stream from number `first` on. Element `i` of a tensor takes word `i`.
template <u32 N> INLINE void random_words(u64 seed, u64 first, u32 (&words)[N]) {
  const u32 skipped = first % 4;
  u32 drawn[N + 7] = {};
#pragma unroll
  for (u32 i = 0; i < N + 3; i += 4) {
    if (i >= N + skipped) break;
    const uint4 block = philox(seed, first / 4 + i / 4, STOCHASTIC_STREAM);
    memcpy(drawn + i, &block, 16);
  }
#pragma unroll
  for (u32 i = 0; i < N; i++)
    words[i] = skipped & 2 ? (skipped & 1 ? drawn[i + 3] : drawn[i + 2]) : (skipped & 1 ? drawn[i + 1] : drawn[i]);
}

INLINE void add_to(Tally *total, Tally part) {
#pragma unroll 1
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    part.signal += __shfl_xor_sync(WHOLE_WARP, part.signal, distance);
    part.noise += __shfl_xor_sync(WHOLE_WARP, part.noise, distance);
    part.max_error = max(part.max_error, __shfl_xor_sync(WHOLE_WARP, part.max_error, distance));
    part.saturated += __shfl_xor_sync(WHOLE_WARP, part.saturated, distance);
    part.zeroed += __shfl_xor_sync(WHOLE_WARP, part.zeroed, distance);
  }
  if (threadIdx.x % WARP != 0) return;
  atomicAdd(&total->signal, part.signal);
  atomicAdd(&total->noise, part.noise);
  atomicMax(&total->max_error, part.max_error);
  if (part.saturated) atomicAdd(&total->saturated, part.saturated);
  if (part.zeroed) atomicAdd(&total->zeroed, part.zeroed);
}

// Calls `use` on each element, rounded as the recipe says.
template <typename T, u32 RUN, typename Use> INLINE void round_each(const Scaled<T, RUN> &x, const Recipe &recipe, Use use) {
  const Codec &codec = recipe.codec;
  u32 words[RUN] = {};
#pragma unroll
  for (u32 i = 0; i < SHARE; i++) {
    const bool is_random = recipe.direction == Recipe::Stochastic;
    if (is_random && i % RUN == 0) random_words(recipe.seed, x.share.start[i / RUN], words);
    use(i, is_random                              ? codec.stochastic(x[i], words[i % RUN])
           : recipe.direction == Recipe::Nearest ? codec.nearest(x[i])
                                                 : codec.toward_zero(x[i]));
  }
}

// Codes or values with any rounding. The two kernels above need fewer instructions.
template <typename T> INLINE void cast(CAST_PARAMETERS(T)) {
  const Scaled<T, Packet<T>::LANES> x(teams, recipe.rule, input, out, known);
  u8 codes[SHARE];
  round_each(x, recipe, [&](u32 i, Rounded rounded) { codes[i] = recipe.codec.code(rounded); });
  if (out.codes) return x.share.store(out.codes, codes);
  T values[SHARE];
#pragma unroll
  for (u32 i = 0; i < SHARE; i++) values[i] = scale_back<T>(recipe.codec.decode(codes[i]), x.scales.inverse);
  x.share.store(out.values, values);
}

template <typename T> INLINE void report(CAST_PARAMETERS(T)) {
  const Scaled<T, Packet<T>::LANES> x(teams, recipe.rule, input, out, known);
  Tally tally = {};
  round_each(x, recipe, [&](u32 i, Rounded rounded) {
    const T value = scale_back<T>(recipe.codec.value(rounded), x.scales.inverse);
    const f64 before = exact(x.x[i]), after = x.share.has(i) ? exact(value) : 0.0;
    const f64 error = before == after ? 0.0 : after - before;
    tally.signal += before * before;
    tally.noise += error * error;
    tally.max_error = max(tally.max_error, u64(__double_as_longlong(error)) << 1 >> 1);
    tally.saturated += fabsf(x[i]) >= recipe.codec.overflows_from || (fabs(after) >= LARGEST<T> && error != 0.0);
    tally.zeroed += after == 0.0 && before != 0.0;
  });
  add_to(out.tally, tally);
}

template <typename T>
INLINE void dequantize(const Teams &teams, const Codec &codec, const u8 *input, const f32 *scale_inv, T *output) {
  const Share<Packet<T>::LANES> share(teams);
  if (!share.exists) return;
  const f32 inverse = scale_inv[share.block];
  u8 codes[SHARE];
  share.load(input, codes);
  Packet<f32, SHARE> decoded;
  if (!if_native(codec, [&](Native format) { decode(codes, format, decoded.lane); })) {
#pragma unroll
    for (u32 i = 0; i < SHARE; i++) decoded.lane[i] = codec.decode(codes[i]);
  }
  share.store(output, scale_back<T>(codec, decoded, inverse).lane);
}

#define TEAM_KERNEL KERNEL __launch_bounds__(MAX_THREADS)
#define CAST_KERNEL(name, T) \
  TEAM_KERNEL fp8_##name##_##T(CAST_PARAMETERS(T)) { name(teams, recipe, input, out, known); }
#define KERNELS(T)                                                                                              \
  CAST_KERNEL(emulate, T)                                                                                       \
  CAST_KERNEL(quantize, T)                                                                                      \
  CAST_KERNEL(cast, T)                                                                                          \
  CAST_KERNEL(report, T)                                                                                        \
  TEAM_KERNEL fp8_amax_##T(const Teams teams, const T *input, u32 *amax) { measure(teams, input, amax); }       \
  TEAM_KERNEL fp8_dequantize_##T(const Teams teams, const Codec codec, const u8 *codes, const f32 *scale_inv,   \
                                 T *values) {                                                                   \
    dequantize(teams, codec, codes, scale_inv, values);                                                         \
  }
FOR_EACH_FLOAT(KERNELS)

// Two four-bit codes to each of `len` bytes. A row of `cols` codes starts on a new byte.
KERNEL fp8_pack(const u8 *codes, u8 *bytes, u64 len, u64 cols) {
  using Bytes = Packet<u8>;
  const u64 start = thread_index() * Bytes::LANES, width = (cols + 1) / 2;
  if (start >= len) return;
  Packet<u8, 2 * Bytes::LANES> pairs = {};
  if (cols % 2 == 0) {
    pairs = pairs.load(codes + 2 * start, 2 * (len - start));
  } else {
    u64 row = start / width, col = start % width;
#pragma unroll
    for (u32 i = 0; i < Bytes::LANES && start + i < len; i++) {
      const u8 *pair = codes + row * cols + 2 * col;
      const bool ends_row = ++col == width;
      pairs.lane[2 * i] = pair[0];
      pairs.lane[2 * i + 1] = ends_row ? 0 : pair[1];
      if (ends_row) row++, col = 0;
    }
  }
  Bytes packed;
#pragma unroll
  for (u32 i = 0; i < Bytes::LANES; i++) packed.lane[i] = (pairs.lane[2 * i] & 0xF) | pairs.lane[2 * i + 1] << 4;
  packed.store(bytes + start, len - start);
}

// Stores `len` row-major elements of `words` words each in a strided view.
KERNEL fp8_scatter(const u16 *values, u16 *view, u64 len, u64 words, const __grid_constant__ Strides strides) {
  const u64 index = thread_index();
  if (index >= len) return;
  u64 offset = 0;
  for (u64 rest = index, i = 0; rest > 0; rest /= strides.size[i++])
    offset += rest % strides.size[i] * strides.stride[i];
#pragma unroll 1
  for (u64 i = 0; i < words; i++) view[offset * words + i] = values[index * words + i];
}
