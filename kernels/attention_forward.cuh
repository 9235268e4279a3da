// The forward pass, with an online softmax.
#pragma once

#include "attention_route.cuh"

namespace attention {

// The rows that a warp owns, in eights. More of them read shared memory less often.
template <typename T, int D> constexpr int FORWARD_R = (D > 128 ? 4 : 8) / sizeof(T);
// Each step rescales the sums. Where those leave room in the registers, a longer one does so less often.
template <typename T, int D> constexpr int FORWARD_STEP = sizeof(T) == 2 && D == 64 ? 128 : STEP<T, D>;

// A weight is 2^((score - shift) * to_log_2) * factor. One log-sum-exp would lose the factor under a mask of -1e9.
struct alignas(8) Softmax { f32 shift, factor; };
static_assert(sizeof(Softmax) == 8);

// A warp's weighted values so far, and for each row the largest score and this lane's total of the weights.
template <typename T, int R, int D> struct OnlineSoftmax {
  Fragment<T, R, D> sum;
  f32 largest[R], total[R] = {};

  // Starting finite keeps a row that is all -inf from computing inf - inf.
  INLINE OnlineSoftmax() {
    UNROLL for (int r = 0; r < R; r++) largest[r] = -FLT_MAX;
  }

  // Takes in the scores `gain * s`, which become their weights.
  template <int N> INLINE void absorb(const Problem<T> &p, Fragment<T, R, N> &s, f32 gain, Tile<T, D> values) {
    UNROLL for (int r = 0; r < R; r++) {
      f32 shift = s.at[r][0];
      UNROLL for (int c = 1; c < N / 4; c++) shift = fmaxf(shift, s.at[r][c]);
      shift = fmaxf(largest[r], s.row_max(shift) * gain);
      const f32 decay = power_of_two((largest[r] - shift) * p.units.to_log_2);
      largest[r] = shift;
      sum.scale_row(r, decay);
      UNROLL for (int c = 0; c < N / 4; c++) {
        s.at[r][c] = power_of_two(fmaf(fmaf(s.at[r][c], gain, -shift), p.units.to_log_2, -p.headroom));
        total[r] = c ? total[r] + s.at[r][c] : fmaf(total[r], decay, s.at[r][c]);
      }
    }
    add_weighted(sum, s, values);
  }
};

// The scores of rows that see a value which `make_finite` replaced become NaN.
template <typename T, int R, int N, int D> INLINE void spoil(Fragment<T, R, N> &s, Tile<T, D> values) {
  UNROLL for (int c = 0; c < N / 4; c++) {
    const f32 spoiled = values.was_finite(s.column(c)) ? 0 : NAN;
    UNROLL for (int r = 0; r < R; r++) s.at[r][c] += s.at[r][c] == -INFINITY ? 0 : spoiled;
  }
}

// The inner loop goes from one tile's dot products to the next one's. It is left only for a tile whose
// scores need more than a factor, so that its instructions are just those that plain tiles run.
template <typename T, int D> INLINE void forward(const Problem<T> &p, const Schedule &schedule, T *out, Softmax *softmax) {
  constexpr int R = FORWARD_R<T, D>, N = FORWARD_STEP<T, D>;
  // These tiles fit every GPU with tensor cores, and asking whether a warp has work would cost more than it saves.
  constexpr bool FULL = TENSOR_CORES<T> && (D == 64 || D == 128);
  const Place<R> place(schedule, p.heads, p.queries, true);
  const Route<T, D, R, N, false> route{p, schedule, place, place.head};
  const Tile<T, D> k = Tile<T, D>::first(), v = k.from(N), q = v.from(N);
  const T *keys = p.k.at(place.batch, place.head / p.group, 0), *values = p.v.at(place.batch, place.head / p.group, 0);

  OnlineSoftmax<T, R, D> online;
  Fragment<T, R, N> s;  // Of the tile `at`, if that is not negative.
  f32 gain = 1;
  int at = -1, next = route.start();
  const int end = route.end();
  const Feed<T, D, N, FULL> feed{end, p.size};
  if (next < end) {
    q.fetch(p.q.at(place.batch, place.head, place.first), p.q.row, place.rows, p.queries - place.first, p.size);
    feed.fetch(k, keys, p.k.row, next);
  }
  ROLLED for (;;) {
    const int stop = route.plain_end(next);
    ROLLED do {
      if (at >= 0) {
        finish_copies();
        if (FULL || next < end) feed.fetch(k, keys, p.k.row, next);
        if (FULL || route.meets(at)) online.absorb(p, s, gain, v);
      }
      at = next;
      if (at >= end) break;
      finish_copies();
      feed.fetch(v, values, p.v.row, at);
      s = {};
      if (FULL || route.meets(at)) add_dots(s, q.from(place.offset), k);
      next = at + N;
      gain = p.units.gain;
    } while (at < stop);
    if (at >= end) break;

    const Step step = route.step(at);
    next = route.visible_from(next);
    if (FULL || route.meets(at)) gain = route.score(s, step);
    if (step.hides) {
      finish_copies();
      if (v.template make_finite<N>()) spoil(s, v);
    }
  }

  finish_copies();
  auto &[sum, largest, total] = online;
  UNROLL for (int r = 0; r < R; r++) {
    const f32 whole = sum.row_sum(total[r]), factor = whole == 0 ? 0 : 1 / whole;
    f32 peak = 0;
    UNROLL for (int c = 0; c < D / 4; c++) peak = fmaxf(peak, fabsf(sum.at[r][c]));
    sum.scale_row(r, within_range<T>(factor, peak));
    if (sum.part() == 0 && place.mine + sum.row(r) < p.queries)
      softmax[place.index + sum.row(r)] = {largest[r], factor * power_of_two(-p.headroom)};
  }
  sum.store(out + place.index * p.size, p.size, p.queries - place.mine, p.size, q.from(place.offset));
}

}  // namespace attention
