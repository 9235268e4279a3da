// What all kernels share: element types, 64-bit indices and 16-byte accesses.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// Named as in Rust, so that a kernel's suffix is candle's name for its dtype.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i16 = short;
using i32 = int;
using i64 = long long;
using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define FOR_EACH_NARROW_FLOAT(X) X(f32) X(f16) X(bf16)
#define FOR_EACH_FLOAT(X) FOR_EACH_NARROW_FLOAT(X) X(f64)

// `dispatch::gpu::kind`.
enum class FloatKind : u32 { F32, F16, BF16 };

constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;

INLINE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// To and from f32, rounding to nearest even.
template <typename T> INLINE f32 widen(T value) { return f32(value); }
template <typename T> INLINE T narrow(f32 value) { return T(value); }

// The largest value of T that an f32 holds.
template <typename T> constexpr f32 LARGEST = 0x1.fffffep127f;
template <> constexpr f32 LARGEST<bf16> = 0x1.fep127f;
template <> constexpr f32 LARGEST<f16> = 65504.0f;

constexpr f32 LOG2_E = 1.44269504088896340736f;

// `__expf` spends three more instructions on results below 2^-126, which are zero here.
INLINE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE f32 power_of_e(f32 x) { return power_of_two(x * LOG2_E); }

// N elements that move in as few accesses as possible: by default, one of 16 bytes.
template <typename T, u32 N = 16 / sizeof(T)>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packet {
  static constexpr u32 LANES = N;
  T lane[N];

  // Reads the first `count` elements, or all if there are more. The rest are zero.
  static INLINE Packet load(const T *source, u64 count) {
    if (count >= N && is_aligned(source)) return *reinterpret_cast<const Packet *>(source);
    Packet packet;
#pragma unroll
    for (u32 i = 0; i < N; i++) packet.lane[i] = i < count ? source[i] : T{};
    return packet;
  }

  // Writes the first `count` elements, or all if there is room for more.
  INLINE void store(T *target, u64 count) const {
    if (count >= N && is_aligned(target)) {
      *reinterpret_cast<Packet *>(target) = *this;
      return;
    }
#pragma unroll
    for (u32 i = 0; i < N; i++)
      if (i < count) target[i] = lane[i];
  }

  static INLINE bool is_aligned(const T *pointer) {
    return reinterpret_cast<u64>(pointer) % alignof(Packet) == 0;
  }
};

constexpr u32 MAX_RANK = 16;

// `dispatch::gpu::Strides`: a view's axes, innermost first.
struct Strides {
  u64 rank, size[MAX_RANK], stride[MAX_RANK];
};
static_assert(sizeof(Strides) == 264);

// `runtime::Position`: a place in a generator's sequence.
struct Position {
  u64 seed, offset;
};
static_assert(sizeof(Position) == 16);

// `runtime::Draw`. In a graph, `position.offset` counts from `*replay`, which each replay sets anew.
struct Draw {
  Position position;
  const Position *replay;
};
static_assert(sizeof(Draw) == 24);

INLINE Position resolve(Draw draw) {
  if (!draw.replay) return draw.position;
  return {draw.replay->seed, draw.replay->offset + draw.position.offset};
}
