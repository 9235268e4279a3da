// Tensors as rows along their last axis. `dispatch/gpu/rows.rs` is the host's side.
#pragma once

#include "reduce.cuh"

#define TEAM_KERNEL KERNEL __launch_bounds__(MAX_TEAM)

// Dense rows, arranged along three axes. `data` is null for an input that is absent.
template <typename T> struct Rows {
  const T *data;
  u64 stride[3];
  u64 middle, inner;  // Zero if the last stride alone leads from each row to the next.

  INLINE const T *row(u64 index) const {
    if (!middle) return data + index * stride[2];
    const u64 outer = index / inner;
    return data + outer / middle * stride[0] + outer % middle * stride[1] + index % inner * stride[2];
  }
};
static_assert(sizeof(Rows<f32>) == 48);

// One team of `size` threads works on each row.
struct Teams {
  u64 rows, width, size;
};
static_assert(sizeof(Teams) == 24);

// The packets of a row that a thread keeps in registers. Wider rows are read again in each pass.
constexpr u32 HELD = 4;

// One of a thread's packets. `held` is HELD for those that are not in registers.
struct Slot {
  u32 held;
  u64 column, left;
};

// A thread's share of one row, of which it holds KEPT packets. Past the last row it is empty, but still
// joins in reductions.
template <typename T, u32 KEPT = HELD> struct Share {
  static constexpr u32 LANES = Packet<T>::LANES;
  u32 size;
  u64 row, width;

  static INLINE u64 team_of(const Teams &teams) { return thread_index() >> (__ffs(u32(teams.size)) - 1); }

  INLINE Share(const Teams &teams, u64 row) : size(teams.size), row(row), width(row < teams.rows ? teams.width : 0) {}
  INLINE explicit Share(const Teams &teams) : Share(teams, team_of(teams)) {}

  INLINE bool leads() const { return width && (threadIdx.x & (size - 1)) == 0; }
  INLINE u32 column(u32 slot) const { return (slot * size + (threadIdx.x & (size - 1))) * LANES; }
  INLINE f32 sum(f32 value) const { return team_sum(value, size); }
  INLINE f32 max(f32 value) const { return team_max(value, size); }

  template <typename Body> INLINE void for_each_held(Body body) const {
    UNROLL for (u32 slot = 0; slot < KEPT; slot++)
      if (column(slot) < width) body(Slot{slot, column(slot), width - column(slot)});
  }

  template <typename Body> INLINE void for_each(Body body) const {
    for_each_held(body);
    ROLLED for (u64 at = column(KEPT); at < width; at += size * LANES) body(Slot{HELD, at, width - at});
  }
};

// Calls `body` on each lane of a packet that lies within the row.
template <typename T, typename Body> INLINE void for_each_lane(Slot slot, Body body) {
  if (slot.left >= Packet<T>::LANES) {
    UNROLL for (u32 lane = 0; lane < Packet<T>::LANES; lane++) body(lane);
    return;
  }
  UNROLL for (u32 lane = 0; lane < Packet<T>::LANES - 1; lane++)
    if (lane < u32(slot.left)) body(lane);
}

// Writes `value(lane)` to each lane of a slot of `row`.
template <typename T, typename Value> INLINE void write(T *row, Slot slot, Value value) {
  Packet<T> packet;
  UNROLL for (u32 lane = 0; lane < Packet<T>::LANES; lane++) packet.lane[lane] = narrow<T>(value(lane));
  packet.store(row + slot.column, slot.left);
}

template <typename T> INLINE Packet<T> read(const T *row, Slot slot) {
  return Packet<T>::load(row + slot.column, slot.left);
}

// A share of a row, read once for any number of passes.
template <typename T> struct Held {
  const T *row;
  Packet<T> packets[HELD];

  template <u32 KEPT> INLINE Held(const Rows<T> &rows, const Share<T, KEPT> &share) : row(rows.row(share.row)) {
    share.for_each_held([&](Slot slot) { packets[slot.held] = read(row, slot); });
  }

  INLINE Packet<T> operator[](Slot slot) const { return slot.held < HELD ? packets[slot.held % HELD] : read(row, slot); }
};

// For kernels in which each thread has one packet of some row, and no row needs a reduction.
template <typename T> struct Spot {
  u64 row;
  Slot slot;

  INLINE explicit Spot(u64 width) {
    const u64 packets = (width + Packet<T>::LANES - 1) / Packet<T>::LANES, index = thread_index();
    row = index < packets ? 0 : index / packets;
    const u64 column = (index - row * packets) * Packet<T>::LANES;
    slot = {HELD, column, width - column};
  }
};
