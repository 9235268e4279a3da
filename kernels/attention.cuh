// Tiled attention with an online softmax. Each warp owns some rows of one result and walks over the
// other sequence a tile at a time, while the next tile is copied in. No sum crosses warps, so there
// are no atomics and every run gives the same bits.
//
// A kernel for heads of size D takes any smaller multiple of 8, and pads it with zeros in shared memory.
//
// The host chooses the number of warps, and sizes the shared memory from
// `STEP`, `FORWARD_R` and `BACKWARD_R`: see src/ops/attention/cuda.rs.
#pragma once

#include "attention_problem.cuh"
#include "attention_tile.cuh"

namespace attention {

constexpr int MAX_THREADS = 128;

// The rows of a passing tile. The widest heads need smaller tiles, to fit in 64 KiB.
template <typename T, int D> constexpr int STEP = (D > 128 ? 64 : 128) / sizeof(T);
// The rows that a warp owns, in eights. More of them read shared memory less often.
template <typename T, int D> constexpr int FORWARD_R = (D > 128 ? 4 : 8) / sizeof(T);
template <typename T, int D> constexpr int BACKWARD_R = D > 128 ? 4 / sizeof(T) : 2;
// The most columns of the keys' and the values' gradients that fit in a warp's registers.
constexpr int KEY_COLUMNS = 128;

// A weight is 2^(score - shift) * factor. One log-sum-exp would lose the factor under a mask of -1e9.
struct alignas(8) Softmax { f32 shift, factor; };
// With a query's dot product of output and output gradient.
struct alignas(16) SoftmaxGradient { f32 shift, factor, dot, unused; };

// Which rows this block and this warp own, of `heads` heads with `length` rows each.
template <int R> struct Place {
  int rows, batch, head, first, offset, mine;
  i64 index;  // Of this warp's first row in a contiguous result.

  // Under a causal mask late queries and early keys have the most work, so those start first.
  INLINE Place(int heads, int length, bool last_first, u32 block = blockIdx.x) {
    rows = blockDim.x / 32 * 8 * R;
    const u32 tiles = (length + rows - 1) / rows, tile = block % tiles, matrix = block / tiles;
    batch = matrix / heads;
    head = matrix % heads;
    first = (last_first ? tiles - 1 - tile : tile) * rows;
    offset = threadIdx.x / 32 * 8 * R;
    mine = first + offset;
    index = i64(matrix) * length + mine;
  }
};

template <typename T, int D> INLINE Tile<T, D> shared_memory() {
  extern __shared__ uint4 memory[];
  return {reinterpret_cast<T *>(memory)};
}

// Turns dot products into scores. The rows of `s` are queries, or keys if `BY_KEY`. A backward pass
// gives `grad`, which takes on the slope of the cap.
template <bool BY_KEY, typename T, int R, int N>
INLINE void scale_and_mask(Fragment<T, R, N> &s, const Problem<T> &p, int batch, int head, int query, int key,
                           Fragment<T, R, N> *grad = nullptr) {
  if (p.softcap) {
    const f32 inner = p.scale / p.softcap;
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < N / 4; c++) {
        const f32 capped = s.at[r][c] = tanhf(s.at[r][c] * inner);
        if (grad) grad->at[r][c] *= fmaf(-capped, capped, 1);
      }
  }
  UNROLL for (int r = 0; r < R; r++) s.scale_row(r, (p.softcap ? p.softcap : p.scale) * LOG2_E);
  const auto query_at = [&](int r, int c) { return query + (BY_KEY ? s.column(c) : s.row(r)); };
  const auto key_at = [&](int r, int c) { return key + (BY_KEY ? s.row(r) : s.column(c)); };
  if (p.bias.data) {
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < N / 4; c++) {
        const f32 *row = p.bias.at(batch, head, min(query_at(r, c), p.queries - 1));
        const f32 bias = __ldg(row + min(key_at(r, c), p.bias_columns - 1));
        s.at[r][c] += in_units_of_log_2(bias);
      }
  }
  const bool overhangs = BY_KEY && query + N > p.queries;
  const bool trails = key < query + (BY_KEY ? N : 8 * R) - 1 + p.trail;
  if (overhangs || trails || key + (BY_KEY ? 8 * R : N) > p.keys_seen(query + 1)) {
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < N / 4; c++)
        if (key_at(r, c) >= p.keys_seen(query_at(r, c) + 1) || key_at(r, c) < query_at(r, c) + p.trail ||
            (BY_KEY && query_at(r, c) >= p.queries))
          s.at[r][c] = -INFINITY;
  }
}

template <typename T, int D> INLINE void forward(const Problem<T> &p, T *out, Softmax *softmax) {
  constexpr int R = FORWARD_R<T, D>, N = STEP<T, D>;
  const Place<R> place(p.heads, p.queries, true);
  const int batch = place.batch, kv_head = place.head / p.group;
  const Tile<T, D> k = shared_memory<T, D>(), v = k.from(N), q = v.from(N);
  const int block_start = p.first_key(place.first), block_end = p.keys_seen(place.first + place.rows);
  const int warp_end = place.mine < p.queries ? p.keys_seen(place.mine + 8 * R) : 0;

  Fragment<T, R, D> sum;
  f32 largest[R], total[R] = {};
  // Starting finite keeps a row that is all -inf from computing inf - inf.
  UNROLL for (int r = 0; r < R; r++) largest[r] = -FLT_MAX;

  if (block_end > block_start) {
    q.fetch(p.q.at(batch, place.head, place.first), p.q.row, place.rows, p.queries - place.first, p.size);
    k.fetch(p.k.at(batch, kv_head, block_start), p.k.row, N, p.keys - block_start, p.size);
  }
  ROLLED for (int key = block_start; key < block_end; key += N) {
    Fragment<T, R, N> s;
    finish_copies();
    v.fetch(p.v.at(batch, kv_head, key), p.v.row, N, p.keys - key, p.size);
    if (key < warp_end) add_dots(s, q.from(place.offset), k);
    finish_copies();
    if (key + N < block_end) k.fetch(p.k.at(batch, kv_head, key + N), p.k.row, N, p.keys - key - N, p.size);
    if (key >= warp_end) continue;

    scale_and_mask<false>(s, p, batch, place.head, place.mine, key);
    UNROLL for (int r = 0; r < R; r++) {
      f32 shift = largest[r];
      UNROLL for (int c = 0; c < N / 4; c++) shift = fmaxf(shift, s.at[r][c]);
      shift = s.row_max(shift);
      const f32 decay = power_of_two(largest[r] - shift);
      largest[r] = shift;
      sum.scale_row(r, decay);
      total[r] *= decay;
      UNROLL for (int c = 0; c < N / 4; c++) total[r] += s.at[r][c] = power_of_two(s.at[r][c] - shift);
    }
    add_weighted(sum, s, v);
  }

  UNROLL for (int r = 0; r < R; r++) {
    const f32 whole = sum.row_sum(total[r]), factor = whole == 0 ? 0 : 1 / whole;
    sum.scale_row(r, factor);
    if (sum.part() == 0 && place.mine + sum.row(r) < p.queries)
      softmax[place.index + sum.row(r)] = {largest[r], factor};
  }
  sum.store(out + place.index * p.size, p.size, p.queries - place.mine, p.size, q.from(place.offset));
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
template <typename T, int D>
INLINE void backward_queries(const Problem<T> &p, const View<T> &grad, const T *out, const Softmax *softmax,
                             SoftmaxGradient *rows, T *grad_q) {
  constexpr int R = BACKWARD_R<T, D>, N = STEP<T, D>;
  const Place<R> place(p.heads, p.queries, true);
  const int batch = place.batch, kv_head = place.head / p.group;
  const Tile<T, D> k = shared_memory<T, D>(), v = k.from(N), q = v.from(N), g = q.from(place.rows);
  const int block_start = p.first_key(place.first), block_end = p.keys_seen(place.first + place.rows);
  const int warp_end = place.mine < p.queries ? p.keys_seen(place.mine + 8 * R) : 0;

  if (grad_q && block_end > block_start) {
    q.fetch(p.q.at(batch, place.head, place.first), p.q.row, place.rows, p.queries - place.first, p.size);
    g.fetch(grad.at(batch, place.head, place.first), grad.row, place.rows, p.queries - place.first, p.size);
    v.fetch(p.v.at(batch, kv_head, block_start), p.v.row, N, p.keys - block_start, p.size);
  }
  Fragment<T, R, D> sum;
  SoftmaxGradient row[R] = {};
  UNROLL for (int r = 0; r < R; r++) {
    const int query = place.mine + sum.row(r);
    const i64 index = place.index + sum.row(r);
    if (query < p.queries) {
      const Softmax saved = softmax[index];
      const f32 dot = partial_dot(out + index * p.size, grad.at(batch, place.head, query), p.size, sum.part());
      row[r] = SoftmaxGradient{saved.shift, saved.factor, dot};
    }
    row[r].dot = sum.row_sum(row[r].dot);
    if (query < p.queries && sum.part() == 0) rows[index] = row[r];
  }
  if (!grad_q) return;

  ROLLED for (int key = block_start; key < block_end; key += N) {
    Fragment<T, R, N> s, grad_s;
    finish_copies();
    k.fetch(p.k.at(batch, kv_head, key), p.k.row, N, p.keys - key, p.size);
    if (key < warp_end) add_dots(grad_s, g.from(place.offset), v);
    finish_copies();
    if (key + N < block_end) v.fetch(p.v.at(batch, kv_head, key + N), p.v.row, N, p.keys - key - N, p.size);
    if (key >= warp_end) continue;

    add_dots(s, q.from(place.offset), k);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < N / 4; c++) grad_s.at[r][c] -= row[r].dot;
    scale_and_mask<false>(s, p, batch, place.head, place.mine, key, &grad_s);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < N / 4; c++) grad_s.at[r][c] *= power_of_two(s.at[r][c] - row[r].shift) * row[r].factor;
    add_weighted(sum, grad_s, k);
  }

  UNROLL for (int r = 0; r < R; r++) sum.scale_row(r, p.scale);
  sum.store(grad_q + place.index * p.size, p.size, p.queries - place.mine, p.size, q.from(place.offset));
}

// The gradients of the keys and values, summed over the query heads that share them. Either may
// be null. Each block finds W of their columns.
template <typename T, int D>
INLINE void backward_keys(const Problem<T> &p, const View<T> &grad, const SoftmaxGradient *rows, T *grad_k, T *grad_v) {
  constexpr int R = BACKWARD_R<T, D>, N = STEP<T, D>;
  constexpr int W = D < KEY_COLUMNS ? D : KEY_COLUMNS;
  const Place<R> place(p.heads / p.group, p.keys, false, blockIdx.x / (D / W));
  const int batch = place.batch, left = blockIdx.x % (D / W) * W;
  const Tile<T, D> q = shared_memory<T, D>(), g = q.from(N), k = g.from(N), v = k.from(place.rows);
  SoftmaxGradient *row = reinterpret_cast<SoftmaxGradient *>(v.at(place.rows, 0));
  const int first_query = max(place.first - p.lead, 0), query_end = min(place.first + place.rows - p.trail, p.queries);
  const int heads = first_query < query_end ? p.group : 0;

  if (heads) {
    k.fetch(p.k.at(batch, place.head, place.first), p.k.row, place.rows, p.keys - place.first, p.size);
    v.fetch(p.v.at(batch, place.head, place.first), p.v.row, place.rows, p.keys - place.first, p.size);
  }
  Fragment<T, R, W> sum_k, sum_v;
  ROLLED for (int head = place.head * p.group; head < place.head * p.group + heads; head++) {
    const SoftmaxGradient *head_rows = rows + (i64(batch) * p.heads + head) * p.queries;
    g.fetch(grad.at(batch, head, first_query), grad.row, N, p.queries - first_query, p.size);
    ROLLED for (int query = first_query; query < query_end; query += N) {
      const bool seen = place.mine < p.keys_seen(query + N);
      Fragment<T, R, N> s, grad_s;
      finish_copies();
      q.fetch(p.q.at(batch, head, query), p.q.row, N, p.queries - query, p.size);
      ROLLED for (int i = threadIdx.x; i < N; i += blockDim.x)
        start_copy(row + i, head_rows + min(query + i, p.queries - 1), query + i < p.queries);
      if (seen) add_dots(grad_s, v.from(place.offset), g);
      finish_copies();
      if (seen) {
        add_dots(s, k.from(place.offset), q);
        UNROLL for (int c = 0; c < N / 4; c++)
          UNROLL for (int r = 0; r < R; r++) grad_s.at[r][c] -= row[s.column(c)].dot;
        scale_and_mask<true>(s, p, batch, head, query, place.mine, &grad_s);
        UNROLL for (int c = 0; c < N / 4; c++) {
          const SoftmaxGradient saved = row[s.column(c)];
          UNROLL for (int r = 0; r < R; r++) {
            s.at[r][c] = power_of_two(s.at[r][c] - saved.shift) * saved.factor;
            grad_s.at[r][c] *= s.at[r][c];
          }
        }
        if (grad_v) add_weighted(sum_v, s, g.from(0, left));
      }
      __syncthreads();
      if (query + N < query_end) g.fetch(grad.at(batch, head, query + N), grad.row, N, p.queries - query - N, p.size);
      if (seen && grad_k) add_weighted(sum_k, grad_s, q.from(0, left));
    }
  }

  UNROLL for (int r = 0; r < R; r++) sum_k.scale_row(r, p.scale);
  const i64 start = place.index * p.size + left;
  if (grad_k) sum_k.store(grad_k + start, p.size, p.keys - place.mine, p.size - left, k.from(place.offset));
  if (grad_v) sum_v.store(grad_v + start, p.size, p.keys - place.mine, p.size - left, v.from(place.offset));
}

}  // namespace attention

#define ATTENTION_KERNEL KERNEL __launch_bounds__(attention::MAX_THREADS, 2)

#define ATTENTION_HEAD_SIZE(T, D)                                                                   \
  ATTENTION_KERNEL attention_forward_##D##_##T(                                                     \
      const attention::Problem<T> p, T *out, attention::Softmax *softmax) {                         \
    attention::forward<T, D>(p, out, softmax);                                                      \
  }                                                                                                 \
  ATTENTION_KERNEL attention_backward_queries_##D##_##T(                                            \
      const attention::Problem<T> p, const attention::View<T> grad, const T *out,                   \
      const attention::Softmax *softmax, attention::SoftmaxGradient *rows, T *grad_q) {             \
    attention::backward_queries<T, D>(p, grad, out, softmax, rows, grad_q);                         \
  }                                                                                                 \
  ATTENTION_KERNEL attention_backward_keys_##D##_##T(                                               \
      const attention::Problem<T> p, const attention::View<T> grad,                                 \
      const attention::SoftmaxGradient *rows, T *grad_k, T *grad_v) {                               \
    attention::backward_keys<T, D>(p, grad, rows, grad_k, grad_v);                                  \
  }

// Each dtype is a module of its own, so that the driver compiles only the one that a program uses.
#define ATTENTION(T)                                                                                \
  ATTENTION_HEAD_SIZE(T, 32) ATTENTION_HEAD_SIZE(T, 64) ATTENTION_HEAD_SIZE(T, 128) ATTENTION_HEAD_SIZE(T, 256)
