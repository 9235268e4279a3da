// Which rows a block owns, which tiles of the other sequence pass it, and what it sees of each.
#pragma once

#include "attention_fragment.cuh"
#include "attention_problem.cuh"

namespace attention {

// The rows of a passing tile. The widest heads need smaller tiles, to fit in 64 KiB.
template <typename T, int D> constexpr int STEP = (D > 128 ? 64 : 128) / sizeof(T);

// What the host works out for one launch.
struct Schedule {
  // What the mask `Holds`, by batch, head and owning block, and `passing` apart for the tiles that pass it.
  // The data is null without a mask.
  View<u8> holds;
  i64 passing;
  // The matrices of the result, and how many of them take turns: what passes those fits in the cache.
  u32 matrices, cohort;
};
static_assert(sizeof(Schedule) == 48);

// Which rows this block and this warp own, of `heads` heads with `length` rows each.
template <int R> struct Place {
  int rows, batch, head, tile, first, offset, mine;
  i64 index;  // Of this warp's first row in a contiguous result.

  // Under a causal mask late queries and early keys have the most work, so those of a whole cohort start first.
  INLINE Place(const Schedule &schedule, int heads, int length, bool last_first, u32 block = blockIdx.x) {
    rows = blockDim.x / 32 * 8 * R;
    const u32 tiles = (length + rows - 1) / rows, leader = block / tiles / schedule.cohort * schedule.cohort;
    const u32 members = min(schedule.cohort, schedule.matrices - leader), turn = block - leader * tiles;
    const u32 matrix = leader + turn % members;
    batch = matrix / heads;
    head = matrix % heads;
    tile = last_first ? tiles - 1 - turn / members : turn / members;
    first = tile * rows;
    // The shuffle tells ptxas that a warp's lanes agree, which frees registers.
    offset = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0) * 8 * R;
    mine = first + offset;
    index = i64(matrix) * length + mine;
  }
};

// What a block sees of one passing tile.
struct Step {
  int at;
  bool is_cut, is_biased;  // By positions; by the mask.
  bool hides;              // Some score, by either.
};

// The tiles that pass a block, for one head of queries. The block owns queries, or keys if `BY_KEY`.
template <typename T, int D, int R, int N, bool BY_KEY> struct Route {
  const Problem<T> &p;
  const Schedule &schedule;
  const Place<R> &place;
  int head;

  // Own row i meets the passing rows from i + trail to i + lead.
  INLINE int trail() const { return BY_KEY ? -p.lead : p.trail; }
  INLINE int lead() const { return BY_KEY ? -p.trail : p.lead; }
  INLINE int own_length() const { return BY_KEY ? p.keys : p.queries; }
  INLINE int length() const { return BY_KEY ? p.queries : p.keys; }
  // Where the passing rows end that own rows before `own_end` meet.
  INLINE int met_by(int own_end) const { return min(length(), min(own_end, own_length()) + lead()); }
  INLINE int end() const { return met_by(place.first + place.rows); }
  // Where those start and end that every row of the block meets.
  INLINE int common_start() const { return min(place.first + place.rows, own_length()) - 1 + trail(); }
  INLINE int common_end() const { return met_by(place.first + 1); }

  INLINE u8 holds(int at) const {
    return schedule.holds.data ? schedule.holds.at(place.batch, head, place.tile)[u32(at) / N * schedule.passing] : VISIBLE;
  }

  // The first tile from `at` on that the mask does not hide wholly.
  INLINE int visible_from(int at) const {
    ROLLED while (at < end() && !(holds(at) & VISIBLE)) at += N;
    return at;
  }

  INLINE int start() const { return visible_from(max(place.first + trail(), 0) / N * N); }

  // Whether this warp's rows meet any of a tile's.
  INLINE bool meets(int at) const {
    return place.mine < own_length() && at < met_by(place.mine + 8 * R) && at + N > place.mine + trail();
  }

  INLINE Step step(int at) const {
    const u8 held = holds(at);
    const bool is_cut = at < common_start() || at + N > common_end();
    return {at, is_cut, bool(held & NON_ZERO), is_cut || held & HIDDEN};
  }

  // Whether dot products lack only a factor, which keeps their order, to be scores.
  INLINE bool only_scales() const { return !p.softcap && p.units.gain > 0; }

  // The tiles from `at` to before this need no `score`, and the one after each is not skipped.
  INLINE int plain_end(int at) const {
    if (!only_scales() || at < common_start()) return at;
    const int limit = common_end() - N + 1;
    if (!schedule.holds.data) return limit;
    ROLLED while (at < limit && holds(at) == VISIBLE && (at + N >= end() || holds(at + N) & VISIBLE)) at += N;
    return at;
  }

  // Turns dot products into scores, which are minus infinity where they are hidden, whatever they were.
  // They still lack the factor that this returns. With a cap, `slopes` gets its slopes.
  INLINE f32 score(Fragment<T, R, N> &s, Step step, f32 (*slopes)[N / 4] = nullptr) const {
    const bool is_scaled = step.is_biased || !only_scales();
    if (p.softcap) {
      const f32 inner = p.scale / p.softcap;
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < N / 4; c++) {
          const f32 capped = s.at[r][c] = tanh_of(s.at[r][c] * inner);
          if (slopes) slopes[r][c] = fmaf(-capped, capped, 1);
        }
    }
    if (is_scaled) {
      UNROLL for (int r = 0; r < R; r++) s.scale_row(r, p.units.gain);
    }
    if (step.is_biased) add_bias(s, step.at);
    if (step.is_cut) {
      UNROLL for (int r = 0; r < R; r++) {
        const int own = place.mine + s.row(r), origin = step.at + s.position(0);
        const int first = own + trail() - origin, end = min(own + lead() + 1, length()) - origin;
        UNROLL for (int c = 0; c < N / 4; c++) {
          const int offset = s.position(c) - s.position(0);
          s.at[r][c] = (offset >= first) & (offset < end) ? s.at[r][c] : -INFINITY;
        }
      }
    }
    return is_scaled ? 1 : p.units.gain;
  }

 private:
  INLINE void add_bias(Fragment<T, R, N> &s, int at) const {
    const auto add = [gain = p.units.bias_gain](f32 &score, f32 bias) { score = fmaf(bias, gain, bias == -INFINITY ? 0 : score); };
    const auto row_of = [&](int query) { return p.bias.at(place.batch, head, min(query, p.queries - 1)); };
    if constexpr (BY_KEY) {
      // A lane has no neighbouring keys here, but eight lanes read 32 bytes between them.
      UNROLL for (int c = 0; c < N / 4; c++) {
        const f32 *row = row_of(at + s.position(c));
        UNROLL for (int r = 0; r < R; r++) add(s.at[r][c], __ldg(row + min(place.mine + s.row(r), p.bias_columns - 1)));
      }
    } else {
      UNROLL for (int r = 0; r < R; r++) {
        // Or ptxas starts the loads of all the rows at once, and spills.
        __syncwarp();
        const f32 *row = row_of(place.mine + s.row(r));
        UNROLL for (int c = 0; c < N / 4; c += 4) {
          const float4 bias = *reinterpret_cast<const float4 *>(row + min(at + s.position(c), p.bias_columns - 4));
          add(s.at[r][c], bias.x), add(s.at[r][c + 1], bias.y), add(s.at[r][c + 2], bias.z), add(s.at[r][c + 3], bias.w);
        }
      }
    }
  }
};

}  // namespace attention
