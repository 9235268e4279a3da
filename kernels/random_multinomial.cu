// Indices drawn in proportion to weights. `src/random/multinomial` explains the two methods.
#include "random.cuh"

struct Summary {
  f64 largest;
  u64 positives;
};
static_assert(sizeof(Summary) == 16);

// Exact, except that adding zero turns -0 into 0.
template <typename T> INLINE f64 weight_of(T weight) { return f64(Real<T>(weight)) + 0.0; }

struct Scanned {
  u64 inclusive, total;
};

// Scans one value from each thread of a block of whole warps. Zero is the identity of `combine`.
template <typename Combine> INLINE Scanned scan_block(u64 value, Combine combine) {
  __shared__ u64 warps[WARP];
  u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  auto scan_warp = [&](u64 mine) {
#pragma unroll
    for (u32 distance = 1; distance < WARP; distance *= 2) {
      u64 other = __shfl_up_sync(WHOLE_WARP, mine, distance);
      if (lane >= distance) mine = combine(other, mine);
    }
    return mine;
  };
  value = scan_warp(value);
  if (lane == WARP - 1) warps[warp] = value;
  __syncthreads();
  u64 totals = scan_warp(lane < blockDim.x / WARP ? warps[lane] : 0);
  // The next call writes `warps` again.
  __syncthreads();
  u64 before = __shfl_sync(WHOLE_WARP, totals, (warp + WARP - 1) % WARP);
  return {warp ? combine(before, value) : value, __shfl_sync(WHOLE_WARP, totals, WARP - 1)};
}

INLINE Scanned sum_block(u64 value) {
  return scan_block(value, [](u64 a, u64 b) { return a + b; });
}

// One block for each row.
template <typename T> INLINE void summarise(const T *weights, u64 categories, Summary *summaries) {
  const T *row = weights + blockIdx.x * categories;
  u64 largest = 0, positives = 0;
  for (u64 i = threadIdx.x; i < categories; i += blockDim.x) {
    u64 bits = to_bits(weight_of(row[i]));
    largest = max(largest, bits);
    positives += bits != 0;
  }
  largest = scan_block(largest, [](u64 a, u64 b) { return max(a, b); }).total;
  positives = sum_block(positives).total;
  if (threadIdx.x == 0) summaries[blockIdx.x] = {from_bits(i64(largest)), positives};
}

// One block for each row, and four neighbouring weights for each thread at a time.
template <typename T>
INLINE void running_sums(const T *weights, u64 categories, const Summary *summaries, f64 full_scale,
                         u64 *sums) {
  constexpr u32 N = 4;
  u64 row = blockIdx.x * categories, carried = 0;
  f64 largest = summaries[blockIdx.x].largest;
  for (u64 start = 0; start < categories; start += N * blockDim.x) {
    u64 first = min(start + N * threadIdx.x, categories), own = 0;
    auto part = Packet<T, N>::load(weights + row + first, categories - first);
    Packet<u64, N> running;
#pragma unroll
    for (u32 i = 0; i < N; i++)
      running.lane[i] = own += __double2ull_rn(weight_of(part.lane[i]) / largest * full_scale);
    Scanned block = sum_block(own);
#pragma unroll
    for (u32 i = 0; i < N; i++) running.lane[i] += carried + block.inclusive - own;
    running.store(sums + row + first, categories - first);
    carried += block.total;
  }
}

// How many of the first `len` places pass `is_before`, given that those come first.
template <typename IsBefore> INLINE u64 partition_point(u64 len, IsBefore is_before) {
  u64 low = 0;
  while (low < len) {
    u64 middle = (low + len) / 2;
    if (is_before(middle)) low = middle + 1;
    else len = middle;
  }
  return low;
}

KERNEL search(const u64 *sums, u64 categories, u64 samples, Draw draw, u32 *indices, u64 len) {
  u64 at = thread_index();
  if (at >= len) return;
  const u64 *row = sums + at / samples * categories;
  u64 point = __umul64hi(Words<u64, 1>(resolve(draw), at)[0], row[categories - 1]);
  indices[at] = u32(partition_point(categories, [&](u64 i) { return row[i] <= point; }));
}

struct alignas(16) Arrival {
  u64 time, category;

  INLINE bool operator<(Arrival other) const {
    return time != other.time ? time < other.time : category < other.category;
  }
};

template <typename T>
INLINE void arrive(const T *weights, u64 categories, const Summary *summaries, Draw draw,
                   Arrival *arrivals, u64 len) {
  u64 at = thread_index();
  if (at >= len) return;
  f64 weight = weight_of(weights[at]);
  f64 wait = exponential(Words<u64, 1>(resolve(draw), at)[0]) + 0x1p-1022;
  f64 time = wait * (summaries[at / categories].largest / weight);
  arrivals[at] = {weight > 0 ? u64(to_bits(time)) : ~0ull, at % categories};
}

// Merges each row's sorted runs of 2^level in pairs. Only a run's first `samples` are read or written.
KERNEL merge(const Arrival *runs, u64 categories, u64 samples, u32 level, Arrival *merged, u64 len) {
  u64 at = thread_index();
  if (at >= len) return;
  u64 width = 1ull << level, column = at % categories, row = at - column;
  u64 place = column % width, own = column - place, other = own ^ width;
  if (place >= samples) return;
  Arrival arrival = runs[at];
  u64 rivals = other < categories ? min(min(width, samples), categories - other) : 0;
  place += partition_point(rivals, [&](u64 i) { return runs[row + other + i] < arrival; });
  if (place < samples) merged[row + min(own, other) + place] = arrival;
}

KERNEL winners(const Arrival *sorted, u64 categories, u64 samples, u32 *indices, u64 len) {
  u64 at = thread_index();
  if (at < len) indices[at] = u32(sorted[at / samples * categories + at % samples].category);
}

#define WEIGHTS(T)                                                                                \
  KERNEL __launch_bounds__(1024) summarise_##T(const T *weights, u64 categories, Summary *out) {  \
    summarise(weights, categories, out);                                                          \
  }                                                                                               \
  KERNEL __launch_bounds__(1024) running_sums_##T(                                                \
      const T *weights, u64 categories, const Summary *summaries, f64 full_scale, u64 *sums) {    \
    running_sums(weights, categories, summaries, full_scale, sums);                               \
  }                                                                                               \
  KERNEL arrive_##T(const T *weights, u64 categories, const Summary *summaries, Draw draw,        \
                    Arrival *arrivals, u64 len) {                                                 \
    arrive(weights, categories, summaries, draw, arrivals, len);                                  \
  }
FOR_EACH_FLOAT(WEIGHTS)
