// `x wᵀ + bias` for a few rows of `x`: one pass over the weights, 16 bytes at a time.
//
// A block has a band of rows of the weights, and its threads share out their chunks. `Weights` gives:
//   PIECES                         how many pieces a chunk holds
//   ARE_FINITE                     whether no weight can be infinite
//   row(index)                     whatever finds a row's chunks
//   load(row, chunk)               16 bytes, and any scales
//   widen(chunk, piece)            PIECE weights, as T
#pragma once

#include "mma.cuh"
#include "reduce.cuh"

constexpr u32 BAND = 4;
constexpr u32 PIECE = 8;
constexpr u32 MAX_ROWS = 8;
constexpr u32 MAX_THREADS = 128;

// The rows of `x` start on 16 bytes, and are whole pieces.
template <typename T> struct Product {
  const T *x;
  const void *bias;
  void *output;
  u64 pitch, depth, outputs;
  u32 rows;
  u32 widens;  // Whether the bias and the output are f32, and not T.

  template <typename Out> INLINE void store(u32 row, u64 column, f32 sum) const {
    if (bias) sum += widen(static_cast<const Out *>(bias)[column]);
    static_cast<Out *>(output)[row * outputs + column] = narrow<Out>(sum);
  }

  // Adds up what each warp found for the block's band, in a fixed order.
  template <u32 WARPS, u32 SUMS> INLINE void finish(const f32 (&of_warp)[WARPS][SUMS], u32 band) const {
    __syncthreads();
    ROLLED for (u32 index = threadIdx.x; index < rows * band; index += blockDim.x) {
      const u64 column = u64(blockIdx.x) * band + index % band;
      if (column >= outputs) continue;
      f32 sum = of_warp[0][index];
      ROLLED for (u32 warp = 1; warp < blockDim.x / WARP; warp++) sum += of_warp[warp][index];
      if (widens) store<f32>(index / band, column, sum);
      else store<T>(index / band, column, sum);
    }
  }
};
static_assert(sizeof(Product<f32>) == 56);

template <u32 ROWS, typename T, typename Weights> INLINE void few_rows(const Product<T> &product, const Weights &weights) {
  const u64 first = u64(blockIdx.x) * BAND;
  const u32 present = ROWS == 1 ? 1 : product.rows;
  decltype(weights.row(0)) rows[BAND];
  UNROLL for (u32 r = 0; r < BAND; r++) rows[r] = weights.row(min(first + r, product.outputs - 1));

  f32 sums[BAND][ROWS] = {};
  const u32 pieces = product.depth / PIECE;
  ROLLED for (u32 chunk = threadIdx.x; chunk * Weights::PIECES < pieces; chunk += blockDim.x) {
    decltype(weights.load(rows[0], 0)) chunks[BAND];
    UNROLL for (u32 r = 0; r < BAND; r++) chunks[r] = weights.load(rows[r], chunk);
    UNROLL for (u32 piece = 0; piece < Weights::PIECES; piece++) {
      if (chunk * Weights::PIECES + piece >= pieces) break;
      Packet<T, PIECE> values[BAND];
      UNROLL for (u32 r = 0; r < BAND; r++) values[r] = weights.widen(chunks[r], piece);
      UNROLL for (u32 m = 0; m < ROWS; m++) {
        if (m >= present) break;
        const auto x = reinterpret_cast<const Packet<T, PIECE> *>(product.x + m * product.pitch)[chunk * Weights::PIECES + piece];
        UNROLL for (u32 lane = 0; lane < PIECE; lane++)
          UNROLL for (u32 r = 0; r < BAND; r++) sums[r][m] = fmaf(widen(values[r].lane[lane]), widen(x.lane[lane]), sums[r][m]);
      }
    }
  }

  __shared__ f32 of_warp[MAX_THREADS / WARP][ROWS * BAND];
  UNROLL for (u32 m = 0; m < ROWS; m++) {
    if (m >= present) break;
    UNROLL for (u32 r = 0; r < BAND; r++) {
      const f32 sum = team_sum(sums[r][m], WARP);
      if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][m * BAND + r] = sum;
    }
  }
  product.finish(of_warp, BAND);
}

// The same for 16-bit types. The tensor cores take all the rows for the price of one, and no weight
// is widened to f32 again.
constexpr u32 MMA_BAND = 16;
constexpr u32 MMA_MAX_THREADS = 512;

// Four lanes share a line: a row of `x`, and two rows of the weights. A sum does not depend on the order
// of its terms, so each lane passes the columns of its own chunks for those that `mma` expects of it.
template <typename T, typename Weights> INLINE void few_rows_mma(const Product<T> &product, const Weights &weights) {
  constexpr u32 SHARERS = 4, LINES = WARP / SHARERS, AHEAD = 2;
  const u32 warp = threadIdx.x / WARP, line = threadIdx.x % WARP / SHARERS, sharer = threadIdx.x % SHARERS;
  const u64 first = u64(blockIdx.x) * MMA_BAND + line;
  const auto upper = weights.row(min(first, product.outputs - 1)), lower = weights.row(min(first + LINES, product.outputs - 1));
  const auto *x = reinterpret_cast<const uint4 *>(product.x + min(line, product.rows - 1) * product.pitch);
  const u32 pieces = product.depth / PIECE, count = (pieces + Weights::PIECES - 1) / Weights::PIECES;

  f32 sums[4] = {};
  ROLLED for (u32 start = warp * SHARERS * AHEAD; start < count; start += blockDim.x / LINES * AHEAD) {
    decltype(weights.load(upper, 0)) chunks[AHEAD][2] = {};
    UNROLL for (u32 i = 0; i < AHEAD; i++) {
      const u32 chunk = start + i * SHARERS + sharer;
      // Past the end `x` is zero, so finite weights may as well be the last chunk's, which is quicker.
      if (!Weights::ARE_FINITE && chunk >= count) continue;
      chunks[i][0] = weights.load(upper, min(chunk, count - 1)), chunks[i][1] = weights.load(lower, min(chunk, count - 1));
    }
    const u32 own = (start + sharer) * Weights::PIECES;
    UNROLL for (u32 i = 0; i < AHEAD; i++)
      UNROLL for (u32 piece = 0; piece < Weights::PIECES; piece++) {
        const u32 offset = i * SHARERS * Weights::PIECES + piece;
        const uint4 b = own + offset < pieces ? (x + own)[offset] : uint4{};
        const Packet<T, PIECE> both[] = {weights.widen(chunks[i][0], piece), weights.widen(chunks[i][1], piece)};
        uint4 a[2];
        memcpy(a, both, sizeof(a));
        mma<T>(sums, sums + 2, {a[0].x, a[1].x, a[0].y, a[1].y}, b.x, b.y);
        mma<T>(sums, sums + 2, {a[0].z, a[1].z, a[0].w, a[1].w}, b.z, b.w);
      }
  }

  __shared__ f32 of_warp[MMA_MAX_THREADS / WARP][MAX_ROWS * MMA_BAND];
  UNROLL for (u32 i = 0; i < 4; i++) of_warp[warp][(2 * sharer + i % 2) * MMA_BAND + i / 2 * LINES + line] = sums[i];
  product.finish(of_warp, MMA_BAND);
}

#define FEW_ROWS_FMA(NAME, T, WEIGHTS)                                                                               \
  KERNEL __launch_bounds__(MAX_THREADS) NAME##_1_##T(Product<T> product, WEIGHTS weights) { few_rows<1>(product, weights); } \
  KERNEL __launch_bounds__(MAX_THREADS) NAME##_8_##T(Product<T> product, WEIGHTS weights) { few_rows<MAX_ROWS>(product, weights); }

// For a 16-bit T.
#if __CUDA_ARCH__ >= 800
#define FEW_ROWS(NAME, T, WEIGHTS) \
  KERNEL __launch_bounds__(MMA_MAX_THREADS) NAME##_mma_##T(Product<T> product, WEIGHTS weights) { few_rows_mma(product, weights); }
#else
#define FEW_ROWS FEW_ROWS_FMA
#endif
