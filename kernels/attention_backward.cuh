// The backward passes, to the queries and to the keys and values. Each computes the scores again.
#pragma once

#include "attention_forward.cuh"

namespace attention {

template <typename T, int D> constexpr int BACKWARD_R = D > 128 ? 4 / sizeof(T) : 2;
// The most columns of which two sums fit in a warp's registers. Wider rows are split over blocks.
template <int D> constexpr int PAIRED_COLUMNS = D < 128 ? D : 128;

// With the weighted mean of the gradients of a query's weights.
struct alignas(16) SoftmaxGradient { f32 shift, factor, mean, unused; };
static_assert(sizeof(SoftmaxGradient) == 16);

// Turns the scores `gain * s` into weights, and the gradients of the weights into those of the scores. `row(r, c)` is
// an element's query. A hidden element gives zeros, whatever its key, its value and its query's other keys hold.
template <typename T, int R, int N, typename Row>
INLINE void softmax_backward(Fragment<T, R, N> &s, Fragment<T, R, N> &grad_s, f32 gain, f32 to_log_2, bool hides, Row row) {
  const auto run = [&](auto can_hide) {
    UNROLL for (int c = 0; c < N / 4; c++)
      UNROLL for (int r = 0; r < R; r++) {
        const SoftmaxGradient query = row(r, c);
        const bool is_hidden = can_hide && s.at[r][c] == -INFINITY;
        const f32 weight = power_of_two(fmaf(s.at[r][c], gain, -query.shift) * to_log_2) * query.factor;
        const f32 product = weight * (grad_s.at[r][c] - query.mean);
        s.at[r][c] = is_hidden ? 0 : weight;
        grad_s.at[r][c] = is_hidden ? 0 : product;
      }
  };
  hides ? run(std::true_type{}) : run(std::false_type{});
}

// A hidden score's slope may be NaN.
template <typename T, int R, int N> INLINE void times_slopes(Fragment<T, R, N> &x, const f32 (*slopes)[N / 4]) {
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int c = 0; c < N / 4; c++) x.at[r][c] *= fmaxf(slopes[r][c], 0);
}

// This lane's quarter of the dot product of two rows.
template <typename T> INLINE f32 partial_dot(const T *a, const T *b, int size, int part) {
  constexpr int CHUNK = Packet<T>::LANES;
  f32 dot = 0;
  ROLLED for (int d = part * CHUNK; d < size; d += 4 * CHUNK) {
    const auto x = *reinterpret_cast<const Packet<T, CHUNK> *>(a + d), y = *reinterpret_cast<const Packet<T, CHUNK> *>(b + d);
    UNROLL for (int i = 0; i < CHUNK; i++) dot = fmaf(x.lane[i], y.lane[i], dot);
  }
  return dot;
}

// The gradient of the queries, unless `grad_q` is null. It also fills `rows` for `backward_keys`.
//
// The gradients of a query's scores sum to zero, so whatever all its keys have in common cancels. In 16 bits
// that takes care. The mean that comes from the rounded output is a little off, by just what those gradients
// do sum to: that `drift` times the mean key is taken out at the end. And the tensor cores get each gradient
// in two parts.
template <typename T, int D>
INLINE void backward_queries(const Problem<T> &p, const Schedule &schedule, const View<T> &grad, const T *out,
                             const Softmax *softmax, SoftmaxGradient *rows, T *grad_q) {
  constexpr bool DRIFTS = sizeof(T) == 2;
  constexpr int R = BACKWARD_R<T, D>, N = STEP<T, D>, W = DRIFTS ? PAIRED_COLUMNS<D> : D;
  const Place<R> place(schedule, p.heads, p.queries, true, blockIdx.x / (D / W));
  const Route<T, D, R, N, false> route{p, schedule, place, place.head};
  const int batch = place.batch, left = blockIdx.x % (D / W) * W;
  const Tile<T, D> k = Tile<T, D>::first(), v = k.from(N), q = v.from(N), g = q.from(place.rows);
  const T *keys = p.k.at(batch, place.head / p.group, 0), *values = p.v.at(batch, place.head / p.group, 0);
  const Feed<T, D, N> feed{p.keys, p.size};

  const int start = grad_q || DRIFTS ? route.start() : route.end();
  if (start < route.end()) {
    q.fetch(p.q.at(batch, place.head, place.first), p.q.row, place.rows, p.queries - place.first, p.size);
    g.fetch(grad.at(batch, place.head, place.first), grad.row, place.rows, p.queries - place.first, p.size);
    feed.fetch(v, values, p.v.row, start);
  }
  Fragment<T, R, W> sum, mean_key;
  SoftmaxGradient row[R] = {};
  f32 drift[R] = {};
  UNROLL for (int r = 0; r < R; r++) {
    const int query = place.mine + sum.row(r);
    const i64 index = place.index + sum.row(r);
    if (query < p.queries) {
      const Softmax saved = softmax[index];
      const f32 dot = partial_dot(out + index * p.size, grad.at(batch, place.head, query), p.size, sum.part());
      row[r] = SoftmaxGradient{saved.shift, saved.factor, dot};
    }
    row[r].mean = sum.row_sum(row[r].mean);
  }

  ROLLED for (int at = start, next; at < route.end(); at = next) {
    const Step step = route.step(at);
    const bool is_met = route.meets(at);
    next = route.visible_from(at + N);
    Fragment<T, R, N> s, grad_s;
    f32 slopes[R][N / 4];  // Only with a cap.
    finish_copies();
    feed.fetch(k, keys, p.k.row, at);
    if (is_met) add_dots(grad_s, g.from(place.offset), v);
    finish_copies();
    if (next < route.end()) feed.fetch(v, values, p.v.row, next);
    if (is_met) add_dots(s, q.from(place.offset), k);
    if (step.hides) k.template make_finite<N>();
    if (!is_met) continue;

    const f32 gain = route.score(s, step, slopes);
    softmax_backward(s, grad_s, gain, p.units.to_log_2, step.hides, [&](int r, int) { return row[r]; });
    if constexpr (DRIFTS) {
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < N / 4; c++) drift[r] += grad_s.at[r][c];
    }
    if (p.softcap) times_slopes(grad_s, slopes), times_slopes(s, slopes);
    if constexpr (TENSOR_CORES<T>) {
      const Fragment<T, R, N> rest = grad_s.remainder();
      const Term<T, R, N, W> terms[] = {{sum, grad_s}, {mean_key, s}, {sum, rest}};
      add_weighted(terms, k.from(0, left));
    } else {
      add_weighted(sum, grad_s, k.from(0, left));
      if constexpr (DRIFTS) add_weighted(mean_key, s, k.from(0, left));
    }
  }

  UNROLL for (int r = 0; r < R; r++) {
    if constexpr (DRIFTS) {
      drift[r] = sum.row_sum(drift[r]);
      row[r].mean += drift[r];
      UNROLL for (int c = 0; c < W / 4; c++) sum.at[r][c] = fmaf(-drift[r], mean_key.at[r][c], sum.at[r][c]);
    }
    sum.scale_row(r, p.scale);
    if (place.mine + sum.row(r) < p.queries && sum.part() == 0 && left == 0) rows[place.index + sum.row(r)] = row[r];
  }
  if (grad_q) sum.store(grad_q + place.index * p.size + left, p.size, p.queries - place.mine, p.size - left, q.from(place.offset));
}

// The gradients of the keys and values, summed over the query heads that share them. Either may
// be null. Each block finds W of their columns.
template <typename T, int D>
INLINE void backward_keys(const Problem<T> &p, const Schedule &schedule, const View<T> &grad, const SoftmaxGradient *rows,
                          T *grad_k, T *grad_v) {
  constexpr int R = BACKWARD_R<T, D>, N = STEP<T, D>, W = PAIRED_COLUMNS<D>;
  const Place<R> place(schedule, p.heads / p.group, p.keys, false, blockIdx.x / (D / W));
  const int batch = place.batch, left = blockIdx.x % (D / W) * W;
  const Tile<T, D> q = Tile<T, D>::first(), g = q.from(N), k = g.from(N), v = k.from(place.rows);
  SoftmaxGradient *row = reinterpret_cast<SoftmaxGradient *>(v.at(place.rows, 0));
  const Feed<T, D, N> feed{p.queries, p.size};

  k.fetch(p.k.at(batch, place.head, place.first), p.k.row, place.rows, p.keys - place.first, p.size);
  v.fetch(p.v.at(batch, place.head, place.first), p.v.row, place.rows, p.keys - place.first, p.size);
  Fragment<T, R, W> sum_k, sum_v;
  ROLLED for (int head = place.head * p.group; head < (place.head + 1) * p.group; head++) {
    const Route<T, D, R, N, true> route{p, schedule, place, head};
    const T *queries = p.q.at(batch, head, 0), *grads = grad.at(batch, head, 0);
    const SoftmaxGradient *head_rows = rows + (i64(batch) * p.heads + head) * p.queries;
    const int start = route.start();
    if (start < route.end()) feed.fetch(g, grads, grad.row, start);
    ROLLED for (int at = start, next; at < route.end(); at = next) {
      const Step step = route.step(at);
      const bool is_met = route.meets(at);
      next = route.visible_from(at + N);
      Fragment<T, R, N> s, grad_s;
      f32 slopes[R][N / 4];
      finish_copies();
      feed.fetch(q, queries, p.q.row, at);
      UNROLL for (int first = 0; first < N; first += WARP) {
        const int i = first + threadIdx.x;
        if (threadIdx.x < WARP && i < N) start_copy(row + slot(i), head_rows + min(at + i, p.queries - 1), true);
      }
      if (is_met) add_dots(grad_s, v.from(place.offset), g);
      finish_copies();
      if (is_met) {
        add_dots(s, k.from(place.offset), q);
        const f32 gain = route.score(s, step, slopes);
        softmax_backward(s, grad_s, gain, p.units.to_log_2, step.hides, [&](int, int c) { return row[s.column(c)]; });
        if (p.softcap) times_slopes(grad_s, slopes);
        if (grad_v) add_weighted(sum_v, s, g.from(0, left));
      }
      __syncthreads();
      if (next < route.end()) feed.fetch(g, grads, grad.row, next);
      if (is_met && grad_k) add_weighted(sum_k, grad_s, q.from(0, left));
    }
  }

  // If nothing passed, the block's own tiles are still arriving.
  finish_copies();
  UNROLL for (int r = 0; r < R; r++) sum_k.scale_row(r, p.scale);
  const i64 start = place.index * p.size + left;
  if (grad_k) sum_k.store(grad_k + start, p.size, p.keys - place.mine, p.size - left, k.from(place.offset));
  if (grad_v) sum_v.store(grad_v + start, p.size, p.keys - place.mine, p.size - left, v.from(place.offset));
}

}  // namespace attention
