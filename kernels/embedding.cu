// Looking up rows of a table. The gradient sorts the lookups, so that each row is summed by one
// team in a fixed order, with no atomics.
#include "indices.cuh"
#include "rows.cuh"

template <typename T>
INLINE void look_up(u64 count, u64 width, Rows<T> table, u64 table_rows, Indices indices, i64 padding, Fault *fault, T *output) {
  const Spot<T> spot(width);
  if (spot.row >= count) return;
  const i64 index = indices[spot.row];
  T *target = output + spot.row * width;
  if (u64(index) < table_rows) return read(table.row(index), spot.slot).store(target + spot.slot.column, spot.slot.left);
  if (index != padding && spot.slot.column == 0) fault->raise(Finding::BadIndex, index, table_rows);
  write(target, spot.slot, [&](u32) { return index == padding ? 0 : NAN; });
}

// How many of some sorted keys are below `key`.
INLINE u64 rank_of(u64 key, const u64 *keys, u64 count) {
  u64 low = 0;
  for (u64 high = count; low < high;) {
    const u64 middle = (low + high) / 2;
    if (keys[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

constexpr u32 FIRST_RUN = 256;

// A key is `row * count + position`, so no two are equal. Each block sorts FIRST_RUN of them.
KERNEL embedding_sort(Indices indices, u64 count, u64 table_rows, u64 *sorted) {
  __shared__ u64 keys[FIRST_RUN];
  const u64 position = thread_index(), first = position - threadIdx.x;
  if (position < count) keys[threadIdx.x] = min(u64(indices[position]), table_rows) * count + position;
  __syncthreads();
  if (position >= count) return;
  const u64 key = keys[threadIdx.x];
  u32 rank = 0;
  for (u32 other = 0, present = min(count - first, u64(FIRST_RUN)); other < present; other++) rank += keys[other] < key;
  sorted[first + rank] = key;
}

// Joins sorted runs in pairs. `run` is a power of two.
KERNEL embedding_merge(const u64 *keys, u64 count, u64 run, u64 *merged) {
  const u64 at = thread_index();
  if (at >= count) return;
  const u64 own = at & ~(run - 1), other = own ^ run, key = keys[at];
  const u64 ahead = other < count ? rank_of(key, keys + other, min(run, count - other)) : 0;
  merged[min(own, other) + (at - own) + ahead] = key;
}

template <typename T> INLINE void sum_rows(Teams teams, const u64 *keys, u64 count, Rows<T> grad, T *grad_table) {
  const Share<T> share(teams);
  if (!share.width) return;
  const u64 base = share.row * count, first = rank_of(base, keys, count);
  share.for_each([&](Slot slot) {
    f32 sums[Packet<T>::LANES] = {};
    for (u64 at = first; at < count && keys[at] - base < count; at++) {
      const auto g = read(grad.row(keys[at] - base), slot);
      UNROLL for (u32 lane = 0; lane < g.LANES; lane++) sums[lane] += widen(g.lane[lane]);
    }
    write(grad_table + share.row * teams.width, slot, [&](u32 lane) { return sums[lane]; });
  });
}

#define EMBEDDING(T)                                                                                         \
  KERNEL embedding_##T(u64 count, u64 width, Rows<T> table, u64 table_rows, Indices indices, i64 padding,    \
                       Fault *fault, T *output) {                                                            \
    look_up(count, width, table, table_rows, indices, padding, fault, output);                               \
  }                                                                                                          \
  TEAM_KERNEL embedding_backward_##T(Teams teams, const u64 *keys, u64 count, Rows<T> grad, T *grad_table) { \
    sum_rows(teams, keys, count, grad, grad_table);                                                          \
  }
FOR_EACH_NARROW_FLOAT(EMBEDDING)
