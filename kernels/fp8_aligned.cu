// Casts of BF16 whose blocks are whole runs of 16 elements, on GPUs that have FP8 instructions.
//
// The bits are those of fp8.cu. Here each kernel has one scaling, one rounding and one output, so it
// has no branch to speak of, and a thread spreads its 32-bit addressing over 64 elements.
#if __CUDA_ARCH__ >= 890
#include "fp8_cast.cuh"

constexpr u32 HELD = 64;
constexpr u32 FLAT_THREADS = 256;
constexpr u32 MAX_THREADS = 512;

using Pair = __nv_bfloat162;

INLINE u32 to_bits(Pair pair) { return reinterpret_cast<const u32 &>(pair); }
INLINE Pair pair_of(u32 bits) { return reinterpret_cast<const Pair &>(bits); }

// Where a thread's runs are: `step` apart from `first` on, for as long as there is `room`.
struct Place {
  u64 first;
  u32 step;
  i32 room;

  INLINE Place(u64 start, u32 offset, u32 step, u32 reach, u64 len)
      : first(start + offset), step(step), room(u32(min(u64(reach), len - start)) - offset) {}
};

// `Spans` in src/fp8/cast/cuda/aligned.rs, which explains the fields. A thread block takes one span,
// and neighbouring threads take neighbouring runs.
struct Spans {
  u64 len, band_stride;
  u32 per_band, width, row_stride, log2_threads_per_row, step, reach;

  INLINE Place place(u32 run) const {
    const u32 band = blockIdx.x / per_band, row = threadIdx.x >> log2_threads_per_row;
    const u64 start = band * band_stride + (blockIdx.x - band * per_band) * width;
    return {start, row * row_stride + (threadIdx.x - (row << log2_threads_per_row)) * run, step, reach, len};
  }

  // The same for `Spans::flat`, whose constants become parts of the instructions.
  INLINE Place flat_place(u32 run) const {
    return {u64(blockIdx.x) * FLAT_THREADS * HELD, threadIdx.x * run, FLAT_THREADS * run, FLAT_THREADS * HELD, len};
  }
};
static_assert(sizeof(Spans) == 40);

// A thread's elements, in runs of RUN. Those past the span's end are zero.
template <u32 RUN> struct Held : Place {
  static constexpr u32 RUNS = HELD / RUN;
  using Run = Packet<u32, RUN / 2>;

  Run runs[RUNS] = {};

  INLINE Held(const Spans &spans, bool are_flat, const bf16 *input) : Place(are_flat ? spans.flat_place(RUN) : spans.place(RUN)) {
    UNROLL for (u32 i = 0; i < RUNS; i++)
      if (has(i)) runs[i] = *entry<RUN>(reinterpret_cast<const Run *>(input), i);
  }

  INLINE bool has(u32 run) const { return i32(run * step) < room; }
  INLINE u64 index(u32 run) const { return first + run * step; }

  // A run's place in an array that has an entry for each WIDTH elements.
  template <u32 WIDTH, typename T> INLINE T *entry(T *array, u32 run) const { return array + first / WIDTH + run * (step / WIDTH); }

  INLINE Packet<f32, RUN> scaled(u32 run, f32 scale) const {
    Packet<f32, RUN> x;
    UNROLL for (u32 i = 0; i < RUN / 2; i++) {
      x.lane[2 * i] = from_bits(runs[run].lane[i] << 16) * scale;
      x.lane[2 * i + 1] = from_bits(runs[run].lane[i] & 0xFFFF0000) * scale;
    }
    return x;
  }

  // The bits of the largest magnitude in some runs, as an f32's.
  INLINE u32 amax(u32 from, u32 to) const {
    Pair largest = pair_of(runs[from].lane[0]);
    UNROLL for (u32 i = from * RUN / 2 + 1; i < to * RUN / 2; i++)
      largest = larger_magnitude(largest, pair_of(runs[i / (RUN / 2)].lane[i % (RUN / 2)]));
    return to_bits(larger_magnitude(largest, __lowhigh2highlow(largest))) & 0x7FFF0000;
  }

  // That of the whole span. Every thread must call it, and only once.
  INLINE u32 span_amax() const {
    __shared__ u32 of_warp[MAX_THREADS / WARP];
    const u32 lane = threadIdx.x % WARP;
    of_warp[threadIdx.x / WARP] = __reduce_max_sync(WHOLE_WARP, amax(0, RUNS));
    __syncthreads();
    return __reduce_max_sync(WHOLE_WARP, lane < blockDim.x / WARP ? of_warp[lane] : 0);
  }

private:
  // NaN is the largest, and the result may have either sign.
  static INLINE Pair larger_magnitude(Pair a, Pair b) {
    u32 larger;
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(to_bits(a)), "r"(to_bits(b)));
    return pair_of(larger);
  }
};

// The scalings. Each gives the scales of a run, and stores those of the blocks. `known` is null, or the
// amax of the whole tensor.

// A block is a span, or the whole tensor.
struct Wide {
  static constexpr bool IS_FLAT = false;
  Scales scales;

  template <u32 RUN> INLINE Wide(const Held<RUN> &x, const ScaleRule &rule, const Outputs<bf16> &out, const u32 *known) {
    const bool is_fixed = rule.kind == ScaleRule::Fixed, is_shared = is_fixed || known;
    scales = rule.fixed_or_amax(from_bits(is_fixed ? 0 : known ? *known : x.span_amax()));
    if (out.scale_inv && threadIdx.x == 0 && !(is_shared && blockIdx.x)) out.scale_inv[blockIdx.x] = scales.inverse;
  }

  template <u32 RUN> INLINE Scales of(const Held<RUN> &, u32) const { return scales; }
};

// A block of WIDTH is a run in each of some neighbouring threads.
template <u32 WIDTH, u32 RUN, typename Rule>
INLINE Scales short_scales(const Held<RUN> &x, u32 run, f32 *scale_inv, Rule rule) {
  u32 amax = x.amax(run, run + 1);
  UNROLL for (u32 distance = WIDTH / RUN / 2; distance; distance /= 2)
    amax = max(amax, __shfl_xor_sync(WHOLE_WARP, amax, distance));
  const Scales scales = rule(from_bits(amax));
  if (scale_inv && threadIdx.x % (WIDTH / RUN) == 0 && x.has(run)) *x.template entry<WIDTH>(scale_inv, run) = scales.inverse;
  return scales;
}

struct Mx {
  static constexpr bool IS_FLAT = true;
  const ScaleRule &rule;
  f32 *scale_inv;

  template <u32 RUN> INLINE Mx(const Held<RUN> &, const ScaleRule &rule, const Outputs<bf16> &out, const u32 *)
      : rule(rule), scale_inv(out.scale_inv) {}

  template <u32 RUN> INLINE Scales of(const Held<RUN> &x, u32 run) const {
    return short_scales<32>(x, run, scale_inv, [&](f32 amax) { return rule.mx_of_bf16(amax); });
  }
};

// `a / b`, given the nearest f32 to `1 / b`. It is rounded as a division is (Markstein), unless it nears
// the ends of f32's range.
INLINE f32 divide(f32 a, f32 b, f32 reciprocal) {
  const f32 estimate = a * reciprocal;
  return fmaf(fmaf(-estimate, b, a), reciprocal, estimate);
}

// `ScaleRule::nvfp4`, with the tensor scale's power of two set aside, so that `divide` serves.
struct Nvfp4 {
  static constexpr bool IS_FLAT = true;
  f32 *scale_inv;
  f32 tensor_scale, unscale, mantissa, reciprocal;

  template <u32 RUN> INLINE Nvfp4(const Held<RUN> &, const ScaleRule &rule, const Outputs<bf16> &out, const u32 *known)
      : scale_inv(out.scale_inv), tensor_scale(rule.tensor_scale(from_bits(*known))) {
    if (out.tensor_scale && (blockIdx.x | threadIdx.x) == 0) *out.tensor_scale = tensor_scale;
    unscale = from_bits((254 << MANTISSA_BITS) - (to_bits(tensor_scale) & EXPONENT));
    mantissa = tensor_scale * unscale;
    reciprocal = 1.0f / mantissa;
  }

  template <u32 RUN> INLINE Scales of(const Held<RUN> &x, u32 run) const {
    return short_scales<16>(x, run, scale_inv, [&](f32 amax) {
      const f32 wanted = fmaxf(divide(divide(amax * unscale, 6.0f, 1.0f / 6.0f), mantissa, reciprocal), 0x1p-6f);
      const f32 block_scale = Native{__NV_E4M3}.decode(Native{__NV_E4M3}.encode(wanted, 0.0f)).x;
      // A number of four bits has no reciprocal near a tie, so one step of Newton's finds the nearest.
      f32 rough;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(block_scale));
      const f32 exact = fmaf(fmaf(-rough, block_scale, 1.0f), rough, rough);
      return Scales{divide(reciprocal, block_scale, exact) * unscale, tensor_scale * block_scale};
    });
  }
};

// The roundings. Each gives the codes of a run as words, or the codes' values. `index` is that of
// the run's first element.

template <__nv_fp8_interpretation_t FORMAT> struct Nearest {
  static INLINE Packet<u32, 4> codes(const Recipe &, const Packet<f32, 16> &x, u64) {
    Packet<u32, 4> words;
    UNROLL for (u32 i = 0; i < 4; i++) {
      const f32 *four = x.lane + 4 * i;
      words.lane[i] = Native{FORMAT}.encode(four[0], four[1]) | u32(Native{FORMAT}.encode(four[2], four[3])) << 16;
    }
    return words;
  }

  static INLINE Packet<f32, 8> values(const Recipe &, Packet<f32, 8> x, u64) {
    UNROLL for (u32 i = 0; i < 8; i += 2) {
      const float2 pair = Native{FORMAT}.decode(Native{FORMAT}.encode(x.lane[i], x.lane[i + 1]));
      x.lane[i] = pair.x, x.lane[i + 1] = pair.y;
    }
    return x;
  }
};
using E4m3 = Nearest<__NV_E4M3>;
using E5m2 = Nearest<__NV_E5M2>;

// To nearest, with BITS for each code.
template <u32 BITS> struct FourBits {
  static constexpr u32 PER_WORD = 32 / BITS;
  // 128 in both halves. From there to 256, BF16 holds the integers and nothing else.
  static constexpr u32 MAGIC = 0x43004300;

  static INLINE Packet<u32, 16 / PER_WORD> codes(const Recipe &, const Packet<f32, 16> &x, u64) {
    Packet<u32, 16 / PER_WORD> words = {};
    UNROLL for (u32 word = 0; word < 16 / PER_WORD; word++) {
      const f32 *low = x.lane + word * PER_WORD, *high = low + PER_WORD / 2;
      UNROLL for (u32 i = 0; i < PER_WORD / 2; i++) words.lane[word] += (two_codes(low[i], high[i]) - MAGIC) << BITS * i;
    }
    return words;
  }

  // MAGIC plus a code in each half.
  static INLINE u32 two_codes(f32 low, f32 high) {
    const auto both = [](f32 value) { return pair_of(to_bits(value) | to_bits(value) >> 16); };
    // Rounding to odd in BF16 changes no result, and lets one instruction serve both values.
    const u32 inexact = __vminu2(__byte_perm(to_bits(low), to_bits(high), 0x5410), 0x00010001);
    const Pair odd = pair_of(__byte_perm(to_bits(low), to_bits(high), 0x7632) | inexact);
    // This makes NaN 6, which is its code.
    const Pair x = __hmin2(odd, both(6.0f)), a = __habs2(x);
    // The code of a magnitude is the least of three lines and 7, rounded to an integer.
    const Pair fine = __hfma2(a, both(2.0f), both(128.0f)), middle = __hfma2(a, both(1.0f), both(130.0f));
    const Pair coarse = __hfma2(a, both(0.5f), both(132.0f));
    const Pair code = __hmin2(__hmin2(fine, middle), __hmin2(coarse, both(135.0f)));
    return to_bits(code) | (to_bits(x) >> 12 & 0x00080008);
  }
};
using E2m1 = FourBits<8>;
using PackedE2m1 = FourBits<4>;

// For any format.
struct Stochastic {
  static INLINE Packet<u32, 4> codes(const Recipe &recipe, const Packet<f32, 16> &x, u64 index) {
    Packet<u32, 4> words = {};
    each(recipe, x, index, [&](u32 i, Rounded r) { words.lane[i / 4] += recipe.codec.code(r) << i % 4 * 8; });
    return words;
  }

  static INLINE Packet<f32, 8> values(const Recipe &recipe, const Packet<f32, 8> &x, u64 index) {
    Packet<f32, 8> values;
    each(recipe, x, index, [&](u32 i, Rounded r) { values.lane[i] = recipe.codec.value(r); });
    return values;
  }

  template <u32 N, typename Use> static INLINE void each(const Recipe &recipe, const Packet<f32, N> &x, u64 index, Use use) {
    UNROLL for (u32 i = 0; i < N; i += 4) {
      const uint4 block = philox(recipe.seed, index / 4 | i / 4, STOCHASTIC_STREAM);
      const u32 words[] = {block.x, block.y, block.z, block.w};
      UNROLL for (u32 j = 0; j < 4; j++) use(i + j, recipe.codec.stochastic(x.lane[i + j], words[j]));
    }
  }
};

#define CAST_PARAMETERS \
  const Spans spans, const __grid_constant__ Recipe recipe, const bf16 *input, const Outputs<bf16> out, const u32 *known

// The outputs. A run is what one store writes, or half of that in four bits.

template <typename Scaling, typename Rounding>
INLINE void quantize(const Spans &spans, const Recipe &recipe, const bf16 *input, const Outputs<bf16> &out, const u32 *known) {
  __builtin_assume(out.scale_inv != nullptr);
  const Held<16> x(spans, Scaling::IS_FLAT, input);
  const Scaling scaling(x, recipe.rule, out, known);
  UNROLL for (u32 run = 0; run < x.RUNS; run++) {
    auto codes = Rounding::codes(recipe, x.scaled(run, scaling.of(x, run).scale), x.index(run));
    if (x.has(run)) *x.entry<16>(reinterpret_cast<decltype(codes) *>(out.codes), run) = codes;
  }
}

template <typename Scaling, typename Rounding>
INLINE void emulate(const Spans &spans, const Recipe &recipe, const bf16 *input, const Outputs<bf16> &out, const u32 *known) {
  const Held<8> x(spans, Scaling::IS_FLAT, input);
  const Scaling scaling(x, recipe.rule, {}, known);
  UNROLL for (u32 run = 0; run < x.RUNS; run++) {
    const Scales scales = scaling.of(x, run);
    const Packet<f32, 8> decoded = Rounding::values(recipe, x.scaled(run, scales.scale), x.index(run));
    const Packet<bf16> values = scale_back<bf16>(recipe.codec, decoded, scales.inverse);
    if (x.has(run)) *x.entry<8>(reinterpret_cast<uint4 *>(out.values), run) = reinterpret_cast<const uint4 &>(values);
  }
}

#define SPAN_KERNEL KERNEL __launch_bounds__(MAX_THREADS)
#define CAST(output, scaling, Scaling, rounding, Rounding)          \
  SPAN_KERNEL fp8_##output##_##scaling##_##rounding(CAST_PARAMETERS) { \
    output<Scaling, Rounding>(spans, recipe, input, out, known);    \
  }
#define BOTH_OUTPUTS(...) CAST(quantize, __VA_ARGS__) CAST(emulate, __VA_ARGS__)
#define EIGHT_BITS(...) BOTH_OUTPUTS(__VA_ARGS__, e4m3, E4m3) BOTH_OUTPUTS(__VA_ARGS__, e5m2, E5m2)
#define FOUR_BITS(...) CAST(quantize, __VA_ARGS__, e2m1, E2m1) CAST(quantize, __VA_ARGS__, packed, PackedE2m1)

EIGHT_BITS(wide, Wide)
EIGHT_BITS(mx, Mx)
FOUR_BITS(mx, Mx)
FOUR_BITS(nvfp4, Nvfp4)
BOTH_OUTPUTS(wide, Wide, stochastic, Stochastic)
BOTH_OUTPUTS(mx, Mx, stochastic, Stochastic)
BOTH_OUTPUTS(nvfp4, Nvfp4, stochastic, Stochastic)

// Raises `amax`, which starts at zero, to that of the tensor.
SPAN_KERNEL fp8_tensor_amax(const Spans spans, const bf16 *input, u32 *amax) {
  const u32 largest = Held<8>(spans, true, input).span_amax();
  if (threadIdx.x == 0) atomicMax(amax, largest);
}
#endif
