// Reading narrow weights. `src/ops/narrow/pack.rs` describes how they are stored.
#include "few_rows.cuh"
#include "fp8_codec.cuh"
#include "indices.cuh"

constexpr u32 GROUP = 32;

struct Arrangement {
  u64 rows, cols, pitch, block_rows, block_cols, blocks_per_row;
  u32 log2_block_cols, shift;
  f32 factor;
  u32 is_packed, is_regular;
  Codec codec;
};

struct Narrow {
  const u8 *codes;
  const f32 *scales;
  const u8 *picks;  // Null if each block has a scale of its own.
  Arrangement shape;

  struct Row {
    const u8 *codes, *picks;
    const f32 *scales;

    INLINE f32 scale(u32 block) const { return scales[picks ? picks[block] : block]; }
  };

  INLINE Row row(u64 index) const {
    const u64 first_block = (shape.block_rows == 1 ? index : index / shape.block_rows) * shape.blocks_per_row;
    return {codes + index * shape.pitch, picks ? picks + first_block : nullptr, picks ? scales : scales + first_block};
  }

  // For a regular matrix, with the factor that `widen_piece` needs.
  INLINE f32 scale_at(const Row &row, u32 column) const {
    return row.scale(column >> shape.log2_block_cols) * shape.factor;
  }

  // For any matrix.
  template <typename T> INLINE f32 value(const Row &row, u64 column) const {
    const u32 code = shape.is_packed ? row.codes[column / GROUP * 16 + column % 16] >> (column & 16) / 4 & 0xF : row.codes[column];
    return widen(scale_back<T>(shape.codec.decode(code), row.scale(column / shape.block_cols)));
  }
};
static_assert(sizeof(Narrow) == 136);

// The E2M1 codes in one half of each byte, as E5M2 codes of 2^-14 times their values.
INLINE u32 as_bytes(u32 pairs, bool high) {
  const u32 codes = high ? pairs : pairs << 4;
  return codes >> 3 & 0x0E0E0E0E | codes & 0x80808080;
}

// Eight codes, read as `Vector::from_bytes` reads them, times the scale. E5M2 is an F16's upper byte.
template <bool ARE_E5M2 = false> INLINE void widen_piece(uint2 codes, u32 shift, f32 scale, f32 (&values)[PIECE]) {
  const u32 mask = 0x80008000 | 0x007F007F << shift;
  UNROLL for (u32 pair = 0; pair < PIECE / 2; pair++) {
    // A selector with its top bit set repeats the byte's sign, which `__byte_perm` cannot ask for.
    const u32 word = pair < 2 ? codes.x : codes.y;
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(pair % 2 ? 0xB3A2 : 0x9180));
    const u32 halves = ARE_E5M2 ? __byte_perm(word, 0, pair % 2 ? 0x3424 : 0x1404) : extended << shift & mask;
    values[2 * pair] = widen(__ushort_as_half(u16(halves))) * scale;
    values[2 * pair + 1] = widen(__ushort_as_half(u16(halves >> 16))) * scale;
  }
}

template <typename T> INLINE Packet<T, PIECE> rounded(const f32 (&values)[PIECE]) {
  Packet<T, PIECE> packet;
  UNROLL for (u32 lane = 0; lane < PIECE; lane += 2) {
    const float2 pair{values[lane], values[lane + 1]};
    const auto put = [&](auto two) { memcpy(packet.lane + lane, &two, sizeof(two)); };
    if constexpr (std::is_same_v<T, f16>) put(__float22half2_rn(pair));
    else if constexpr (std::is_same_v<T, bf16>) put(__float22bfloat162_rn(pair));
    else put(pair);
  }
  return packet;
}

// A regular matrix, as the `Weights` of `few_rows`.
template <typename T, bool PACKED> struct Coded : Narrow {
  static constexpr u32 PIECES = PACKED ? 4 : 2;
  static constexpr bool ARE_FINITE = true;

  struct Chunk {
    uint4 codes;
    f32 scales[PIECES / 2];
  };

  INLINE Chunk load(const Row &row, u32 index) const {
    Chunk chunk{__ldcs(reinterpret_cast<const uint4 *>(row.codes) + index)};
    UNROLL for (u32 half = 0; half < PIECES / 2; half++) chunk.scales[half] = scale_at(row, (index * PIECES + 2 * half) * PIECE);
    return chunk;
  }

  INLINE Packet<T, PIECE> widen(const Chunk &chunk, u32 piece) const {
    uint2 codes = piece % 2 ? uint2{chunk.codes.z, chunk.codes.w} : uint2{chunk.codes.x, chunk.codes.y};
    if (PACKED) codes = {as_bytes(codes.x, piece / 2), as_bytes(codes.y, piece / 2)};
    f32 values[PIECE];
    widen_piece<PACKED>(codes, shape.shift, chunk.scales[piece / 2], values);
    return rounded<T>(values);
  }
};
template <typename T> using Bytes = Coded<T, false>;
template <typename T> using Nibbles = Coded<T, true>;

// Which part to widen. With indices, its rows are those that they name.
struct Part {
  u64 first_row, rows, first_col, cols;
};
static_assert(sizeof(Part) == 32);

// Each thread has one piece. The part starts on a group.
template <typename T> INLINE void widen_part(const Narrow &matrix, Part part, Indices indices, i64 padding, Fault *fault, T *output) {
  const u64 pieces = (part.cols + PIECE - 1) / PIECE, place = thread_index() / pieces;
  if (place >= part.rows) return;
  const u64 offset = (thread_index() - place * pieces) * PIECE, column = part.first_col + offset, left = part.cols - offset;
  const i64 index = indices.data ? indices[place] : part.first_row + place;

  f32 values[PIECE];
  if (u64(index) >= matrix.shape.rows) {
    if (index != padding && offset == 0) fault->raise(Finding::BadIndex, index, matrix.shape.rows);
    UNROLL for (u32 lane = 0; lane < PIECE; lane++) values[lane] = index == padding ? 0 : NAN;
  } else if (const Narrow::Row row = matrix.row(index); matrix.shape.is_regular) {
    const bool is_packed = matrix.shape.is_packed;
    uint2 codes = *reinterpret_cast<const uint2 *>(row.codes + (is_packed ? column / GROUP * 16 + column % 16 : column));
    if (is_packed) codes = {as_bytes(codes.x, column & 16), as_bytes(codes.y, column & 16)};
    widen_piece(codes, matrix.shape.shift, matrix.scale_at(row, column), values);
  } else {
    UNROLL for (u32 lane = 0; lane < PIECE; lane++) values[lane] = lane < left ? matrix.value<T>(row, column + lane) : 0;
  }
  rounded<T>(values).store(output + place * part.cols + offset, left);
}

#define NARROW(T, PRODUCTS)                                                                                  \
  PRODUCTS(narrow_bytes, T, Bytes<T>)                                                                        \
  PRODUCTS(narrow_nibbles, T, Nibbles<T>)                                                                    \
  KERNEL narrow_widen_##T(Narrow matrix, Part part, Indices indices, i64 padding, Fault *fault, T *output) { \
    widen_part(matrix, part, indices, padding, fault, output);                                               \
  }
NARROW(f32, FEW_ROWS_FMA)
NARROW(f16, FEW_ROWS)
NARROW(bf16, FEW_ROWS)
