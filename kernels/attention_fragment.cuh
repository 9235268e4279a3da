// The two matrix products that attention is made of, each done by one warp: on the tensor cores
// for F16 and BF16 from capability 8.0, else with fused multiply-adds.
#pragma once

#include "attention_tile.cuh"
#include "mma.cuh"

namespace attention {

template <typename T> constexpr bool TENSOR_CORES = __CUDA_ARCH__ >= 800 && sizeof(T) == 2;

// Two neighbours in a row, rounded to T.
template <typename T> INLINE Packet<T, 2> pair(f32 a, f32 b) { return {{a, b}}; }
template <> INLINE Packet<f16, 2> pair(f32 a, f32 b) {
  const __half2 both = __floats2half2_rn(a, b);
  return {{both.x, both.y}};
}
template <> INLINE Packet<bf16, 2> pair(f32 a, f32 b) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(a, b);
  return {{both.x, both.y}};
}

// A warp's matrix of 8 R rows and N columns, in registers. Four lanes share each row.
template <typename T, int R, int N> struct Fragment {
  static constexpr int COLUMNS = N / 4;
  // How far apart those four lanes are. `mma` wants neighbours. Without it, neighbours that read
  // the same column share one access to shared memory.
  static constexpr int APART = TENSOR_CORES<T> ? 1 : 8;
  f32 at[R][COLUMNS] = {};

  static INLINE int part() { return threadIdx.x / APART % 4; }
  static INLINE int row(int r) { return 8 * r + threadIdx.x / (TENSOR_CORES<T> ? 4 : 1) % 8; }
  static INLINE int column(int c, int of_part = part()) { return c / 2 * 8 + 2 * of_part + c % 2; }
  // The row of a passing tile whose `slot` is that column.
  static INLINE int position(int c) { return c / 4 * 16 + 4 * part() + c % 4; }

  static INLINE f32 row_sum(f32 x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, APART);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2 * APART);
  }
  static INLINE f32 row_max(f32 x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, APART));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2 * APART));
  }

  INLINE void scale_row(int r, f32 factor) {
    UNROLL for (int c = 0; c < COLUMNS; c++) at[r][c] *= factor;
  }

  // What rounding to T takes from each element.
  INLINE Fragment remainder() const {
    Fragment rest;
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < COLUMNS; c += 2) {
        const Packet<T, 2> rounded = pair<T>(at[r][c], at[r][c + 1]);
        UNROLL for (int i = 0; i < 2; i++) rest.at[r][c + i] = at[r][c + i] - widen(rounded.lane[i]);
      }
    return rest;
  }

  // Writes up to `present` rows of up to `columns` elements, `pitch` apart. They pass through a tile
  // that only this warp uses, so that stores are 16 bytes.
  template <int D> INLINE void store(T *target, int pitch, int present, int columns, Tile<T, D> staging) const {
    constexpr int CHUNK = Tile<T, N>::CHUNK, CHUNKS = Tile<T, N>::CHUNKS;
    __syncwarp();
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int c = 0; c < COLUMNS; c += 2)
        *reinterpret_cast<Packet<T, 2> *>(staging.at(row(r), column(c))) = pair<T>(at[r][c], at[r][c + 1]);
    __syncwarp();
    ROLLED for (int i = threadIdx.x % 32; i < min(present, 8 * R) * CHUNKS; i += 32) {
      const int row = i / CHUNKS, column = i % CHUNKS * CHUNK;
      if (column < columns) *reinterpret_cast<uint4 *>(target + row * pitch + column) = *reinterpret_cast<uint4 *>(staging.at(row, column));
    }
  }
};

// Four 8 x 8 matrices; each lane names one of their 32 rows.
template <bool TRANSPOSE> INLINE uint4 load_matrices(const void *row) {
  const u32 address = __cvta_generic_to_shared(row);
  uint4 m;
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  return m;
}

// Adds a (8 R x 16) times b (16 x 16) to the columns of `sum` from 16 n on.
template <typename T, int R, int N>
INLINE void mma_columns(Fragment<T, R, N> &sum, int n, const uint4 (&a)[R / 2], uint4 b) {
  UNROLL for (int m = 0; m < R / 2; m++) {
    f32 *upper = sum.at[2 * m] + 4 * n, *lower = sum.at[2 * m + 1] + 4 * n;
    mma<T>(upper, lower, a[m], b.x, b.y);
    mma<T>(upper + 2, lower + 2, a[m], b.z, b.w);
  }
}

// sum += a bᵀ: the dot product of each row of `a` with each row of `b`.
template <typename T, int R, int N, int D>
INLINE void add_dots(Fragment<T, R, N> &sum, Tile<T, D> a, Tile<T, D> b) {
  if constexpr (TENSOR_CORES<T>) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int d = 0; d < D; d += 16) {
      uint4 left[R / 2];
      UNROLL for (int m = 0; m < R / 2; m++)
        left[m] = load_matrices<false>(a.at(16 * m + lane % 16, d + lane / 16 * 8));
      UNROLL for (int n = 0; n < N / 16; n++)
        mma_columns(sum, n, left, load_matrices<false>(b.at(16 * n + lane / 16 * 8 + lane % 8, d + (lane & 8))));
    }
  } else {
    ROLLED for (int d = 0; d < D; d += 4) {
      Packet<T, 4> left[R];
      UNROLL for (int r = 0; r < R; r++) left[r] = *reinterpret_cast<Packet<T, 4> *>(a.at(sum.row(r), d));
      UNROLL for (int c = 0; c < N / 4; c++) {
        const Packet<T, 4> right = *reinterpret_cast<Packet<T, 4> *>(b.at(sum.column(c), d));
        UNROLL for (int i = 0; i < 4; i++)
          UNROLL for (int r = 0; r < R; r++) sum.at[r][c] = fmaf(left[r].lane[i], right.lane[i], sum.at[r][c]);
      }
    }
  }
}

template <typename T, int R, int N, int W> struct Term {
  Fragment<T, R, W> &sum;
  const Fragment<T, R, N> &weights;
};

// sum += weights b, for each term: weighted sums of the first W columns of the rows of `b`, which is read once.
template <typename T, int R, int N, int W, int D, int TERMS>
INLINE void add_weighted(const Term<T, R, N, W> (&terms)[TERMS], Tile<T, D> b) {
  const int lane = threadIdx.x % 32;
  if constexpr (TENSOR_CORES<T>) {
    UNROLL for (int k = 0; k < N / 16; k++) {
      uint4 left[TERMS][R / 2];
      UNROLL for (int t = 0; t < TERMS; t++) {
        const auto packed = [&](int r, int c) {
          const Packet<T, 2> both = pair<T>(terms[t].weights.at[r][c], terms[t].weights.at[r][c + 1]);
          u32 bits;
          memcpy(&bits, &both, sizeof bits);
          return bits;
        };
        UNROLL for (int r = 0; r < R; r += 2)
          left[t][r / 2] = {packed(r, 4 * k), packed(r + 1, 4 * k), packed(r, 4 * k + 2), packed(r + 1, 4 * k + 2)};
      }
      UNROLL for (int n = 0; n < W / 16; n++) {
        const uint4 right = load_matrices<true>(b.at(16 * k + lane % 16, 16 * n + lane / 16 * 8));
        UNROLL for (int t = 0; t < TERMS; t++) mma_columns(terms[t].sum, n, left[t], right);
      }
    }
  } else {
    using Sum = Fragment<T, R, W>;
    // Each of a row's four lanes in turn shares its weights with the other three.
    ROLLED for (int part = 0; part < 4; part++)
      UNROLL for (int k = 0; k < N / 4; k++)
        UNROLL for (int t = 0; t < TERMS; t++) {
          Sum &sum = terms[t].sum;
          f32 left[R];
          UNROLL for (int r = 0; r < R; r++) left[r] = __shfl_sync(WHOLE_WARP, terms[t].weights.at[r][k], 8 * part + lane % 8);
          UNROLL for (int c = 0; c < W / 4; c += 2) {
            const Packet<T, 2> right = *reinterpret_cast<Packet<T, 2> *>(b.at(Sum::column(k, part), Sum::column(c)));
            UNROLL for (int i = 0; i < 2; i++)
              UNROLL for (int r = 0; r < R; r++) sum.at[r][c + i] = fmaf(left[r], right.lane[i], sum.at[r][c + i]);
          }
        }
  }
}

template <typename T, int R, int N, int W, int D>
INLINE void add_weighted(Fragment<T, R, W> &sum, const Fragment<T, R, N> &weights, Tile<T, D> b) {
  const Term<T, R, N, W> terms[] = {{sum, weights}};
  add_weighted(terms, b);
}

}  // namespace attention
