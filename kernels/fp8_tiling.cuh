// How threads divide a tensor's blocks.
//
// A *team* of 1 to 1024 neighbouring threads, a power of two, takes one block. Each thread keeps
// up to SHARE elements in registers, so a block of up to 16,384 is read once. A larger one is
// divided among several teams. The rows of a block are cut into *runs*, each of which makes one
// 16-byte store, and neighbouring threads take neighbouring runs.
#pragma once
#include <type_traits>

#include "common.cuh"

constexpr u32 SHARE = 16;
constexpr u32 MAX_THREADS = 1024;

struct Block {
  u64 start, rows, cols;
};

// The twin of src/fp8/tiling.rs.
struct Tiling {
  u64 len, rows, cols, block_rows, block_cols, bands_per_matrix, blocks_per_band, blocks;

  // Past the last block, there are no rows.
  INLINE Block block(u64 index) const {
    if (index >= blocks) return {0, 0, 0};
    if (cols == len) return {index * block_cols, 1, min(block_cols, len - index * block_cols)};
    const u64 band = index / blocks_per_band, matrix = band / bands_per_matrix;
    const u64 row = (band - matrix * bands_per_matrix) * block_rows;
    const u64 col = (index - band * blocks_per_band) * block_cols;
    return {(matrix * rows + row) * cols + col, min(block_rows, rows - row), min(block_cols, cols - col)};
  }
};

// `Teams` in src/fp8/launch.rs.
struct Teams {
  Tiling tiling;
  u64 runs_per_row, per_block, log2_size;

  INLINE u32 size() const { return 1 << u32(log2_size); }

  // The largest `value` in this thread's team. Every thread must call it, and only once.
  INLINE u32 reduce_max(u32 value) const {
    value = reduce_lanes(value, min(size(), WARP));
    if (size() <= WARP) return value;
    __shared__ u32 of_warp[MAX_THREADS / WARP];
    const u32 warp = threadIdx.x / WARP, warps = size() / WARP;
    if (threadIdx.x % WARP == 0) of_warp[warp] = value;
    __syncthreads();
    return reduce_lanes(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))], WARP);
  }

  static INLINE u32 reduce_lanes(u32 value, u32 lanes) {
#if __CUDA_ARCH__ >= 800
    if (lanes == WARP) return __reduce_max_sync(WHOLE_WARP, value);
#endif
#pragma unroll 1
    for (u32 distance = lanes / 2; distance > 0; distance /= 2)
      value = max(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
  }
};

static_assert(sizeof(Teams) == 88);

// This thread's part of its block, in runs of RUN elements.
template <u32 RUN> struct Share {
  static constexpr u32 RUNS = SHARE / RUN;

  u64 block;
  bool exists, leads_team, leads_block;
  // Whether each run is either empty, or whole and at a multiple of RUN.
  bool is_regular = true;
  u64 start[RUNS];
  u32 count[RUNS];

  INLINE Share(const Teams &teams) {
    const u32 member = threadIdx.x & (teams.size() - 1);
    const u64 team = thread_index() >> u32(teams.log2_size);
    block = teams.per_block == 1 ? team : teams.tiling.blocks == 1 ? 0 : team / teams.per_block;
    const u64 piece = team - block * teams.per_block;
    const Block extent = teams.tiling.block(block);
    exists = extent.rows > 0;
    leads_team = exists && member == 0;
    leads_block = leads_team && piece == 0;
    const u64 first = (piece * RUNS << u32(teams.log2_size)) + member;
    if (teams.tiling.block_rows == 1) {
      // The usual case needs no division, and 32 bits for all but the first run.
      const u64 col = first * RUN;
      const u32 left = min(extent.cols - min(col, extent.cols), u64(SHARE * MAX_THREADS));
#pragma unroll
      for (u32 i = 0; i < RUNS; i++) {
        const u32 offset = i * RUN * teams.size();
        start[i] = extent.start + col + offset;
        count[i] = min(left - min(offset, left), RUN);
      }
      is_regular = ((u32(extent.start) | left) & (RUN - 1)) == 0;
      return;
    }
    const u64 rows_per_step = teams.size() / teams.runs_per_row;
    const u64 runs_per_step = teams.size() - rows_per_step * teams.runs_per_row;
    u64 row = first / teams.runs_per_row, run = first - row * teams.runs_per_row;
#pragma unroll
    for (u32 i = 0; i < RUNS; i++) {
      const u64 col = run * RUN;
      start[i] = extent.start + row * teams.tiling.cols + col;
      count[i] = row < extent.rows && col < extent.cols ? min(extent.cols - col, u64(RUN)) : 0;
      is_regular &= ((u32(start[i]) | count[i]) & (RUN - 1)) == 0;
      const bool wraps = (run += runs_per_step) >= teams.runs_per_row;
      row += rows_per_step + wraps;
      run -= wraps ? teams.runs_per_row : 0;
    }
  }

  // Elements past the block's edge read as zero. All loads are issued before any is needed.
  template <typename T> INLINE void load(const T *source, T (&elements)[SHARE]) const {
    using Run = Packet<T, RUN>;
    if (is_regular && Run::is_aligned(source)) {
      Words<T> words[RUNS] = {};
#pragma unroll
      for (u32 i = 0; i < RUNS; i++)
        if (count[i]) words[i] = *reinterpret_cast<const Words<T> *>(source + start[i]);
      memcpy(elements, words, sizeof(words));
      return;
    }
#pragma unroll
    for (u32 i = 0; i < SHARE; i++) elements[i] = has(i) ? source[start[i / RUN] + i % RUN] : T{};
  }

  template <typename T> INLINE void store(T *target, const T (&elements)[SHARE]) const {
    using Run = Packet<T, RUN>;
    if (is_regular && Run::is_aligned(target)) {
      Words<T> words[RUNS];
      memcpy(words, elements, sizeof(words));
#pragma unroll
      for (u32 i = 0; i < RUNS; i++)
        if (count[i]) *reinterpret_cast<Words<T> *>(target + start[i]) = words[i];
      return;
    }
#pragma unroll
    for (u32 i = 0; i < SHARE; i++)
      if (has(i)) target[start[i / RUN] + i % RUN] = elements[i];
  }

  INLINE bool has(u32 element) const { return element % RUN < count[element / RUN]; }

private:
  // A run as whole words, which the compiler moves together even where the elements are narrow.
  template <typename T>
  using Words = std::conditional_t<RUN * sizeof(T) % 4 == 0, Packet<u32, (RUN * sizeof(T) + 3) / 4>, Packet<T, RUN>>;
};
