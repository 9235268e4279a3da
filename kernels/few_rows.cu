// A few rows through 16-bit weights.
#include "few_rows.cuh"

template <typename T> struct Plain {
  static constexpr u32 PIECES = 1;
  static constexpr bool ARE_FINITE = false;
  const T *data;
  u64 pitch;

  INLINE const uint4 *row(u64 index) const { return reinterpret_cast<const uint4 *>(data + index * pitch); }
  INLINE uint4 load(const uint4 *row, u32 chunk) const { return __ldcs(row + chunk); }

  INLINE Packet<T> widen(const uint4 &chunk, u32) const { return reinterpret_cast<const Packet<T> &>(chunk); }
};
static_assert(sizeof(Plain<f16>) == 16);

FEW_ROWS(few_rows, f16, Plain<f16>)
FEW_ROWS(few_rows, bf16, Plain<bf16>)
