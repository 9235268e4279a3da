// The arithmetic of narrow formats and their scales: the twin of src/fp8/codec.rs and
// src/fp8/cast/scale.rs, which explain it. Every result has the same bits as theirs.
#pragma once
#include <cuda_fp8.h>

#include <type_traits>

#include "common.cuh"

constexpr u32 SIGN = 0x80000000;
constexpr u32 EXPONENT = 0x7F800000;
constexpr u32 MANTISSA = 0x007FFFFF;
constexpr u32 MANTISSA_BITS = 23;

INLINE u32 to_bits(f32 value) { return __float_as_uint(value); }
INLINE f32 from_bits(u32 bits) { return __uint_as_float(bits); }
INLINE f32 not_a_number() { return from_bits(0x7FC00000); }

struct Rounded {
  f32 input;
  f32 clamped;
  u32 binade;
  f32 offset;
  f32 sum;
};

struct Codec {
  u32 shift;
  u32 min_normal;
  f32 max;
  f32 limit;
  f32 overflows_from;
  f32 past_max;
  f32 nan_value;
  f32 zero;
  u32 max_code;
  u32 nan_code;
  u32 sign_code;

  // fminf drops a NaN, which `value` and `code` find again in the input.
  INLINE Rounded nearest(f32 input) const {
    const f32 clamped = fminf(fabsf(input), limit);
    const u32 binade = ::max(to_bits(clamped) & EXPONENT, min_normal);
    const f32 offset = from_bits(binade + (shift << MANTISSA_BITS));
    return {input, clamped, binade, offset, clamped + offset};
  }

  // These two have the bits of `Codec::directed`, from instructions that round one way.
  INLINE Rounded toward_zero(f32 input) const {
    Rounded r = nearest(input);
    r.sum = __fadd_rz(r.clamped, r.offset);
    return r;
  }

  INLINE Rounded stochastic(f32 input, u32 word) const {
    Rounded r = nearest(input);
    // The offset is 2^23 spacings, and the word's top 24 bits are a share of one.
    const f32 lowered = __fmaf_ru(-f32(word >> 8), r.offset * 0x1p-47f, r.clamped);
    r.sum = __fadd_ru(fmaxf(lowered, 0.0f), r.offset);
    return r;
  }

  INLINE f32 value(Rounded r) const {
    const f32 magnitude = r.sum - r.offset;
    const f32 value = copysignf(magnitude > max ? past_max : magnitude, r.input) + zero;
    return isnan(r.input) ? nan_value : value;
  }

  INLINE u8 code(Rounded r) const {
    const u32 steps = to_bits(r.sum) - to_bits(r.offset);
    const u32 magnitude = steps + ((r.binade - min_normal) >> shift);
    const bool negative = to_bits(r.input) & SIGN && (magnitude | to_bits(zero)) != 0;
    return isnan(r.input) ? nan_code : magnitude | (negative ? sign_code : 0);
  }

  INLINE f32 decode(u32 code) const {
    const u32 magnitude = code & (sign_code - 1);
    const f32 raised = from_bits((magnitude << shift) + min_normal);
    f32 value = fminf(raised * 0.5f, raised - from_bits(min_normal));
    value = magnitude > max_code ? past_max : value;
    value = magnitude > max_code + 1 || code == nan_code ? nan_value : value;
    return code & sign_code ? -value : value;
  }
};

static_assert(sizeof(Codec) == 44);

template <typename T> INLINE T scale_back(f32 value, f32 inverse) {
  const f32 product = value * inverse;
  const bool is_near = fabsf(0.5f * value * inverse) < (std::is_same_v<T, f16> ? 1 : 0.75f) * LARGEST<T>;
  return narrow<T>(is_near && fabsf(product) > LARGEST<T> ? copysignf(LARGEST<T>, product) : product);
}

// A format that the GPU converts by itself, two values at a time: to nearest even, saturating.
struct Native {
  __nv_fp8_interpretation_t format;

  INLINE u16 encode(f32 low, f32 high) const { return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, format); }
  INLINE float2 decode(u16 pair) const { return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, format)); }
};

// Calls `body` if the target has instructions for `codec`, and says whether it did.
template <typename Body> INLINE bool if_native(const Codec &codec, Body body) {
#if __CUDA_ARCH__ >= 890
  if (codec.limit == 448.0f) return body(Native{__NV_E4M3}), true;
  // E5M2Fnuz has the same limit.
  if (codec.limit == 57344.0f && signbit(codec.zero)) return body(Native{__NV_E5M2}), true;
#endif
  return false;
}

struct Scales {
  f32 scale;
  f32 inverse;
};

struct ScaleRule {
  enum Kind : u32 { Fixed, Amax, MxFloor, MxRceil, Nvfp4 };

  static constexpr u32 MIN_MX_SCALE = 1 << (MANTISSA_BITS - 1);
  static constexpr u32 MAX_MX_SCALE = 254 << MANTISSA_BITS;

  Kind kind;
  f32 max;
  f32 bound;
  u32 mask;
  Codec e4m3;

  INLINE f32 tensor_scale(f32 amax) const {
    return isfinite(amax) ? fmaxf(amax / (e4m3.max * max), 0x1p-120f) : not_a_number();
  }

  INLINE Scales nvfp4(f32 amax, f32 tensor_scale) const {
    const Rounded r = e4m3.nearest(fmaxf(amax / max / tensor_scale, 0x1p-6f));
    const f32 block_scale = r.sum - r.offset;
    return {1.0f / tensor_scale / block_scale, tensor_scale * block_scale};
  }

  // For every kind but Nvfp4.
  INLINE Scales scales(f32 amax) const {
    if (kind == MxFloor) {
      const u32 top = (to_bits(max) & EXPONENT) - to_bits(1.0f);
      return mx(::max(to_bits(amax) & EXPONENT, top) - top, amax);
    }
    if (kind == MxRceil) {
      const u32 ratio = to_bits(amax / max);
      const u32 up = min((ratio + (1 << MANTISSA_BITS) - 1) & EXPONENT, MAX_MX_SCALE);
      return mx(ratio <= MIN_MX_SCALE ? 0 : up, amax);
    }
    return fixed_or_amax(amax);
  }

  INLINE Scales fixed_or_amax(f32 amax) const {
    f32 scale = bound;
    if (kind == Amax) {
      scale = from_bits(to_bits(fminf(max / amax, bound)) & mask);
      scale = isfinite(amax) ? scale : not_a_number();
    }
    return {scale, 1.0f / scale};
  }

  // For both MX kinds, where amax has a short mantissa: `amax / max` could not round onto a power of two.
  INLINE Scales mx_of_bf16(f32 amax) const {
    const bool rounds_up = kind == MxRceil;
    const u32 top = (to_bits(max) & EXPONENT) - to_bits(1.0f), carry = rounds_up ? ~to_bits(max) & MANTISSA : 0;
    const u32 exponent = ::max((to_bits(amax) + carry) & EXPONENT, top) - top;
    return mx(rounds_up && isinf(amax) ? MAX_MX_SCALE : exponent, amax);
  }

  static INLINE Scales mx(u32 exponent, f32 amax) {
    if (isnan(amax)) return {not_a_number(), not_a_number()};
    return {from_bits(::max(MAX_MX_SCALE - exponent, MIN_MX_SCALE)),
            from_bits(::max(exponent, MIN_MX_SCALE))};
  }
};
