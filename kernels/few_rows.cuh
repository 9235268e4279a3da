// `x wᵀ + bias` for a few rows of `x`: one pass over the weights, 16 bytes at a time.
//
// A block has BAND rows of the weights, and its threads share out their chunks. `Weights` gives:
//   PIECES                         how many pieces a chunk holds
//   row(index)                     whatever finds a row's chunks
//   load(row, chunk)               16 bytes, and any scales
//   widen(chunk, piece, values)    PIECE weights
#pragma once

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

  template <typename Out> INLINE void finish(u32 row, u64 column, f32 sum) const {
    if (bias) sum += widen(static_cast<const Out *>(bias)[column]);
    static_cast<Out *>(output)[row * outputs + column] = narrow<Out>(sum);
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
      f32 values[BAND][PIECE];
      UNROLL for (u32 r = 0; r < BAND; r++) weights.widen(chunks[r], piece, values[r]);
      UNROLL for (u32 m = 0; m < ROWS; m++) {
        if (m >= present) break;
        const auto x = reinterpret_cast<const Packet<T, PIECE> *>(product.x + m * product.pitch)[chunk * Weights::PIECES + piece];
        UNROLL for (u32 lane = 0; lane < PIECE; lane++)
          UNROLL for (u32 r = 0; r < BAND; r++) sums[r][m] = fmaf(values[r][lane], widen(x.lane[lane]), sums[r][m]);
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
  __syncthreads();
  const u32 row = threadIdx.x / BAND;
  const u64 column = first + threadIdx.x % BAND;
  if (row >= present || column >= product.outputs) return;
  f32 sum = of_warp[0][threadIdx.x];
  for (u32 warp = 1; warp < blockDim.x / WARP; warp++) sum += of_warp[warp][threadIdx.x];
  if (product.widens) product.template finish<f32>(row, column, sum);
  else product.template finish<T>(row, column, sum);
}

#define FEW_ROWS(NAME, T, WEIGHTS)                                                                                   \
  KERNEL __launch_bounds__(MAX_THREADS) NAME##_1_##T(Product<T> product, WEIGHTS weights) { few_rows<1>(product, weights); } \
  KERNEL __launch_bounds__(MAX_THREADS) NAME##_8_##T(Product<T> product, WEIGHTS weights) { few_rows<MAX_ROWS>(product, weights); }
