// Choosing a token from each row of logits, with one block to a row. `src/random/tokens` has the method.
#include "fault.cuh"
#include "random.cuh"
#include "reduce.cuh"

constexpr u32 THREADS = MAX_TEAM;
constexpr u32 NO_TOKEN = 0xFFFFFFFF;

// `Settings` in `random/tokens/mod.rs`.
struct Settings {
  f64 top_p;
  u32 top_k;
  f32 coldness;
};
static_assert(sizeof(Settings) == 16);

// `simd::math::exp`, step for step.
INLINE f32 exponent(f32 x) {
  constexpr f32 LOG2_E = 1.44269504088896340736f, LN_2 = 0.69314718055994530942f;
  constexpr f32 LN_2_REST = 0.69314718055994530942 - f64(LN_2), ROUNDER = 3 << 22 | 127;
  constexpr f32 C2 = 1.0f / 2, C3 = C2 / 3, C4 = C3 / 4, C5 = C4 / 5, C6 = C5 / 6;
  const f32 rounded = fmaf(x, LOG2_E, ROUNDER), whole = rounded - ROUNDER;
  const f32 rest = fmaf(whole, -LN_2_REST, fmaf(whole, -LN_2, x));
  const f32 square = __fmul_rn(rest, rest), scale = __uint_as_float(__float_as_uint(rounded) << 23);
  const f32 high = fmaf(square, C6, fmaf(rest, C5, C4));
  const f32 tail = fmaf(square, fmaf(square, high, fmaf(rest, C3, C2)), rest);
  return x < -87 ? 0 : fmaf(tail, scale, scale);
}

// It orders as the logits do. NaN is above all.
INLINE u32 rank_of(f32 logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return isnan(logit) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

template <typename T> struct Candidates {
  const T *logits;
  u64 count;
  f32 largest, coldness;
  u32 least_rank;

  INLINE u32 rank(u64 token) const { return rank_of(widen(logits[token])); }

  INLINE u32 weight(u64 token) const {
    return rank(token) < least_rank ? 0 : u32(exponent(__fmul_rn(widen(logits[token]) - largest, coldness)) * 0x1p30f);
  }

  // Keeps the fewest top ranks whose measures reach `needed(total)`, or all if they do not. It finds
  // the least of them a digit at a time.
  template <typename Measure, typename Needed> INLINE void keep(Measure measure, Needed needed) {
    constexpr u32 BITS = 4, DIGITS = 1 << BITS;
    u32 found = 0;
    u64 missing = 0;
    ROLLED for (int shift = 32 - BITS; shift >= 0; shift -= BITS) {
      u64 of_digit[DIGITS] = {}, total = 0;
      for (u64 token = threadIdx.x; token < count; token += THREADS)
        if (const u32 digit = (rank(token) ^ found) >> shift; digit < DIGITS) of_digit[digit] += measure(weight(token));
      ROLLED for (u32 digit = 0; digit < DIGITS; digit++) total += of_digit[digit] = team_sum(of_digit[digit], THREADS);
      if (shift == 32 - BITS) missing = needed(total);
      if (missing > total) return;
      u32 digit = DIGITS - 1;
      while (of_digit[digit] < missing) missing -= of_digit[digit--];
      found |= digit << shift;
    }
    least_rank = found;
  }
};

template <typename T> INLINE void choose(const T *all, u64 count, Settings settings, Draw draw, Fault *fault, u32 *tokens) {
  const T *logits = all + blockIdx.x * count;
  u64 best = 0;
  for (u64 token = threadIdx.x; token < count; token += THREADS) best = max(best, u64(rank_of(widen(logits[token]))) << 32 | ~u32(token));
  const u32 likeliest = ~u32(team_reduce(best, THREADS, [](u64 a, u64 b) { return max(a, b); }));
  const f32 largest = widen(logits[likeliest]);
  if (!isfinite(largest) || settings.coldness == 0) {
    if (threadIdx.x != 0) return;
    if (!isfinite(largest)) fault->raise(Finding::BadLogits, blockIdx.x, count);
    tokens[blockIdx.x] = isfinite(largest) ? likeliest : NO_TOKEN;
    return;
  }

  Candidates<T> candidates{logits, count, largest, settings.coldness, 0};
  if (settings.top_k < count) candidates.keep([](u32 weight) { return weight != 0; }, [&](u64) { return settings.top_k; });
  if (settings.top_p < 1) candidates.keep([](u32 weight) { return weight; }, [&](u64 total) { return u64(ceil(f64(total) * settings.top_p)); });

  // Each thread sums a run of neighbours, and the one whose run holds the point walks it again.
  __shared__ u64 of_thread[THREADS];
  const u64 run = (count + THREADS - 1) / THREADS, first = min(threadIdx.x * run, count), end = min(first + run, count);
  u64 own = 0, before = 0, total = 0;
  for (u64 token = first; token < end; token++) own += candidates.weight(token);
  of_thread[threadIdx.x] = own;
  __syncthreads();
  for (u32 other = 0; other < THREADS; other++) {
    if (other == threadIdx.x) before = total;
    total += of_thread[other];
  }
  const u64 point = __umul64hi(Words<u64, 1>(resolve(draw), blockIdx.x)[0], total);
  if (point < before || point >= before + own) return;
  u64 token = first;
  while ((before += candidates.weight(token)) <= point) token++;
  tokens[blockIdx.x] = token;
}

#define CHOOSE(T)                                                                                                                  \
  KERNEL __launch_bounds__(THREADS) choose_token_##T(const T *logits, u64 count, Settings settings, Draw draw, Fault *fault, u32 *tokens) { \
    choose(logits, count, settings, draw, fault, tokens);                                                                          \
  }
FOR_EACH_NARROW_FLOAT(CHOOSE)
