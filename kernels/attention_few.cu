// Attention for a few queries, which alone could not fill the GPU. So the keys are split over blocks,
// and a second kernel joins their sums in a fixed order.
//
// A block has ROWS queries that share their keys. A team of neighbouring threads reads one key at a
// time, PIECE columns to a thread, and keeps an online softmax of its own.
#include "attention_problem.cuh"
#include "reduce.cuh"

using namespace attention;

constexpr int THREADS = 128, ROWS = 4, PIECE = 8;
constexpr int MIN_TEAM = 4;
// The keys that a team loads before it uses any.
constexpr int AT_ONCE = 4;

// Weighted values and the total of their weights, which are e^(score - shift) times the same power of two.
struct Partial {
  f32 shift, total, sum;

  template <typename Part> static INLINE Partial joined(int count, Part part) {
    Partial all{-FLT_MAX, 0, 0};
    for (int at = 0; at < count; at++) all.shift = fmaxf(all.shift, part(at).shift);
    for (int at = 0; at < count; at++) {
      const Partial one = part(at);
      const f32 decay = power_of_e(one.shift - all.shift);
      all.total = fmaf(one.total, decay, all.total);
      all.sum = fmaf(one.sum, decay, all.sum);
    }
    return all;
  }

  // A query that sees no key gives zeros.
  template <typename T> INLINE T mean() const { return narrow<T>(total == 0 ? 0 : sum * within_range<T>(1 / total, fabsf(sum))); }
};

// `positions`, if given, has each query's place in its own sequence, where the keys then end.
// `partials` has, for each row of the output and each split, the sums and then the shift and the total.
template <typename T> INLINE void attend(const Problem<T> &p, const u32 *positions, int splits, f32 *partials, T *output) {
  const int rows = p.group * p.queries, bands = (rows + ROWS - 1) / ROWS, kv_heads = p.heads / p.group;
  const int top = blockIdx.x % bands * ROWS, split = blockIdx.x / bands % splits, matrix = blockIdx.x / bands / splits;
  const int batch = matrix / kv_heads, kv_head = matrix % kv_heads;
  const int team_size = max(MIN_TEAM, 1 << (32 - __clz((p.size - 1) / PIECE))), teams = THREADS / team_size;
  const int team = threadIdx.x / team_size, column = threadIdx.x % team_size * PIECE, left = max(p.size - column, 0);

  const u64 length = positions ? u64(positions[i64(batch) * p.queries]) + p.queries : p.keys;
  const bool is_lost = length > p.keys;
  const int keys = is_lost ? 0 : length, trail = p.trail + keys - p.keys, lead = p.lead + keys - p.keys;
  const int first = max(trail, 0), end = max(min(keys, p.queries + lead), first), step = teams * AT_ONCE;
  const int share = ((end - first + splits - 1) / splits + step - 1) / step * step;
  const int start = min(first + split * share, end), stop = min(start + share, end);

  const f32 ceiling = __int_as_float((127 - int(p.headroom)) << 23);
  f32 q[ROWS][PIECE], sums[ROWS][PIECE] = {}, shift[ROWS], total[ROWS];
  int query[ROWS];
  const f32 *bias[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int row = min(top + r, rows - 1), head = kv_head * p.group + row / p.queries;
    query[r] = row % p.queries;
    const auto piece = Packet<T, PIECE>::load(p.q.at(batch, head, query[r]) + column, left);
    UNROLL for (int c = 0; c < PIECE; c++) q[r][c] = widen(piece.lane[c]);
    bias[r] = p.bias.at(batch, head, query[r]);
    shift[r] = -FLT_MAX;
    total[r] = is_lost ? NAN : 0;
  }

  ROLLED for (int base = start; base < stop; base += step) {
    Packet<T, PIECE> k[AT_ONCE], v[AT_ONCE];
    UNROLL for (int j = 0; j < AT_ONCE; j++) {
      const int key = base + j * teams + team, present = key < stop ? left : 0;
      k[j] = Packet<T, PIECE>::load(p.k.at(batch, kv_head, key) + column, present);
      v[j] = Packet<T, PIECE>::load(p.v.at(batch, kv_head, key) + column, present);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      if (top + r >= rows) break;
      f32 scores[AT_ONCE] = {}, largest = shift[r];
      UNROLL for (int j = 0; j < AT_ONCE; j++)
        UNROLL for (int c = 0; c < PIECE; c++) scores[j] = fmaf(q[r][c], widen(k[j].lane[c]), scores[j]);
      for (int distance = team_size / 2; distance; distance /= 2)
        UNROLL for (int j = 0; j < AT_ONCE; j++) scores[j] += __shfl_xor_sync(WHOLE_WARP, scores[j], distance);
      UNROLL for (int j = 0; j < AT_ONCE; j++) {
        const int key = base + j * teams + team;
        const bool is_seen = key < stop && key >= query[r] + trail && key <= query[r] + lead;
        const f32 added = is_seen && p.bias.data ? bias[r][min(key, p.bias_columns - 1)] : 0;
        const f32 scaled = p.softcap ? p.softcap * tanhf(scores[j] * (p.scale / p.softcap)) : scores[j] * p.scale;
        scores[j] = is_seen && added != -INFINITY ? scaled + added : -INFINITY;
        largest = fmaxf(largest, scores[j]);
      }
      const f32 decay = power_of_e(shift[r] - largest);
      shift[r] = largest;
      total[r] *= decay;
      UNROLL for (int c = 0; c < PIECE; c++) sums[r][c] *= decay;
      UNROLL for (int j = 0; j < AT_ONCE; j++) {
        // A hidden value may be anything.
        if (scores[j] == -INFINITY) continue;
        const f32 weight = power_of_e(scores[j] - largest) * ceiling;
        total[r] += weight;
        UNROLL for (int c = 0; c < PIECE; c++) sums[r][c] = fmaf(weight, widen(v[j].lane[c]), sums[r][c]);
      }
    }
  }

  __shared__ f32 all_sums[ROWS][THREADS * PIECE], shifts[ROWS][THREADS / MIN_TEAM], totals[ROWS][THREADS / MIN_TEAM];
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int c = 0; c < PIECE; c++) all_sums[r][threadIdx.x * PIECE + c] = sums[r][c];
    if (column == 0) shifts[r][team] = shift[r], totals[r][team] = total[r];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < min(ROWS, rows - top) * p.size; at += THREADS) {
    const int r = at / p.size, c = at % p.size;
    const auto of_team = [&](int team) { return Partial{shifts[r][team], totals[r][team], all_sums[r][team * team_size * PIECE + c]}; };
    const Partial own = Partial::joined(teams, of_team);
    const i64 row = i64(matrix) * rows + top + r;
    if (splits == 1) {
      output[row * p.size + c] = own.mean<T>();
      continue;
    }
    f32 *target = partials + (row * splits + split) * (p.size + 2);
    target[c] = own.sum;
    if (c == 0) target[p.size] = own.shift, target[p.size + 1] = own.total;
  }
}

template <typename T> INLINE void join(const f32 *partials, int splits, u64 size, u64 len, T *output) {
  const u64 at = thread_index();
  if (at >= len) return;
  const f32 *row = partials + at / size * splits * (size + 2);
  const u64 column = at % size;
  const auto of_split = [&](int split) {
    const f32 *own = row + split * (size + 2);
    return Partial{own[size], own[size + 1], own[column]};
  };
  output[at] = Partial::joined(splits, of_split).template mean<T>();
}

#define ATTENTION(T)                                                                                                       \
  KERNEL __launch_bounds__(THREADS) attention_few_##T(Problem<T> p, const u32 *positions, int splits, f32 *partials, T *output) { \
    attend(p, positions, splits, partials, output);                                                                        \
  }                                                                                                                        \
  KERNEL attention_join_##T(const f32 *partials, int splits, u64 size, u64 len, T *output) {                               \
    join(partials, splits, size, len, output);                                                                             \
  }
FOR_EACH_NARROW_FLOAT(ATTENTION)
