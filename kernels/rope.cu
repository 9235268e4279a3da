// Rotary embeddings. The backward pass is the same rotation, the other way.
#include "rows.cuh"

// `Plan` in `ops/rope/cuda.rs`.
struct Plan {
  u64 rows, pairs;
  u64 rows_per_batch, rows_per_position, positions;
  u64 table_rows_per_batch[2];  // Of the cosines and the sines. Zero for a table that all share.
  u32 interleaved;
  f32 direction;
};
static_assert(sizeof(Plan) == 64);

// Each thread turns one packet's worth of pairs.
template <typename T> INLINE void rotate(const Plan &plan, Rows<T> input, Rows<T> cosines, Rows<T> sines, T *output) {
  constexpr u32 LANES = Packet<T>::LANES;
  const Spot<T> spot(plan.pairs);
  if (spot.row >= plan.rows) return;
  const u64 batch = spot.row / plan.rows_per_batch, position = spot.row / plan.rows_per_position % plan.positions;
  const auto cos = read(cosines.row(batch * plan.table_rows_per_batch[0] + position), spot.slot);
  const auto sin = read(sines.row(batch * plan.table_rows_per_batch[1] + position), spot.slot);
  const T *x = input.row(spot.row);
  T *y = output + spot.row * 2 * plan.pairs;
  const auto turn = [&](u32 lane, T &a, T &b) {
    const f32 c = widen(cos.lane[lane]), s = plan.direction * widen(sin.lane[lane]), p = widen(a), q = widen(b);
    a = narrow<T>(p * c - q * s);
    b = narrow<T>(p * s + q * c);
  };

  const u64 column = spot.slot.column, left = spot.slot.left;
  if (plan.interleaved) {
    auto both = Packet<T, 2 * LANES>::load(x + 2 * column, 2 * left);
    UNROLL for (u32 lane = 0; lane < LANES; lane++) turn(lane, both.lane[2 * lane], both.lane[2 * lane + 1]);
    both.store(y + 2 * column, 2 * left);
  } else {
    auto first = read(x, spot.slot), second = read(x + plan.pairs, spot.slot);
    UNROLL for (u32 lane = 0; lane < LANES; lane++) turn(lane, first.lane[lane], second.lane[lane]);
    first.store(y + column, left);
    second.store(y + plan.pairs + column, left);
  }
}

#define ROPE(T) \
  KERNEL rope_##T(Plan plan, Rows<T> x, Rows<T> cos, Rows<T> sin, T *output) { rotate(plan, x, cos, sin, output); }
FOR_EACH_NARROW_FLOAT(ROPE)
