// The distributions of `src/random/distribution`, whose structs these mirror field for field.
// `draw` gives the 16 bytes that start at element `first`.
#include "random.cuh"

template <typename T> constexpr u32 LANES = Packet<T>::LANES;

template <typename T> struct Uniform {
  Real<T> span, low, bounds[2];

  INLINE Packet<T> draw(Position position, u64 first) const {
    Words<Bits<T>, LANES<T>> words(position, first);
    Packet<T> values;
#pragma unroll
    for (u32 i = 0; i < LANES<T>; i++) values.lane[i] = T(clamp(fma(unit(words[i]), span, low), bounds));
    return values;
  }
};

template <typename T> struct Normal {
  Real<T> deviation, mean;

  INLINE Packet<T> draw(Position position, u64 first) const {
    Words<Bits<Real<T>>, LANES<T>> words(position, first);
    Packet<T> values;
#pragma unroll
    for (u32 i = 0; i < LANES<T>; i += 2) {
      auto [x, y] = normal_pair(words[i], words[i + 1]);
      values.lane[i] = T(fma(x, deviation, mean));
      values.lane[i + 1] = T(fma(y, deviation, mean));
    }
    return values;
  }
};

// Rejection sampling from COUNT words a value. One that has failed n times reads stream n.
template <typename T, typename W, u32 COUNT, typename Propose>
INLINE Packet<T> by_rejection(Position position, u64 first, Propose propose) {
  Packet<T> values;
  u32 pending = (1 << LANES<T>) - 1;
  for (u64 stream = 0; pending; stream++) {
    Words<W, COUNT * LANES<T>> words(position, COUNT * first, stream);
#pragma unroll
    for (u32 i = 0; i < LANES<T>; i++)
      if (pending >> i & 1 && propose(words.word + COUNT * i, values.lane[i])) pending ^= 1 << i;
  }
  return values;
}

template <typename T> struct TruncatedNormal {
  using R = Real<T>;
  R step, origin, limits[2], cost[3], bounds[2];
  enum : u32 { NORMAL, UNIFORM, EXPONENTIAL } proposal;

  INLINE bool allows(R t) const { return limits[0] <= t && t <= limits[1]; }

  INLINE Packet<T> draw(Position position, u64 first) const {
    return by_rejection<T, Bits<R>, 2>(position, first, [&](const Bits<R> *words, T &value) {
      R t;
      bool accepted = true;
      if (proposal == NORMAL) {
        auto [x, y] = normal_pair(words[0], words[1]);
        t = allows(x) ? x : y;
      } else {
        t = proposal == UNIFORM ? unit(words[0]) : exponential(words[0]);
        accepted = fma(fma(cost[2], t, cost[1]), t, cost[0]) <= exponential(words[1]);
      }
      value = T(clamp(fma(t, step, origin), bounds));
      return accepted && allows(t);
    });
  }
};

template <typename T> struct Integers {
  static constexpr u64 NARROW = 1 << 26;
  u64 low, count, surplus;

  INLINE Packet<T> draw(Position position, u64 first) const {
    if (count < NARROW)
      return by_rejection<T, u32, 1>(position, first, [&](const u32 *word, T &value) {
        value = T(low + __umulhi(*word, u32(count)));
        return *word * u32(count) >= u32(surplus);
      });
    return by_rejection<T, u64, 1>(position, first, [&](const u64 *word, T &value) {
      value = T(low + __umul64hi(*word, count));
      return *word * count >= surplus;
    });
  }
};

template <typename T> struct Bernoulli {
  u64 ones;

  INLINE Packet<T> draw(Position position, u64 first) const {
    Words<u32, LANES<T>> words(position, first);
    Packet<T> values;
#pragma unroll
    for (u32 i = 0; i < LANES<T>; i++) values.lane[i] = words[i] < ones ? T(1.0f) : T(0.0f);
    return values;
  }
};

template <typename T> struct Permutation {
  static constexpr u32 ROUNDS = 12;
  u64 len;
  u32 high_bits, low_bits;

  static INLINE u32 round(u32 target, u32 source, u32 key, u32 bits) {
    u32 hash = (source ^ key) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 16) * 0xC2B2AE35u;
    return (target + (hash >> (32 - bits))) & ~0u >> (32 - bits);
  }

  INLINE Packet<T> draw(Position position, u64 first) const {
    Words<u32, ROUNDS> keys(position, 0);
    Packet<T> values = {};
#pragma unroll
    for (u32 i = 0; i < LANES<T>; i++) {
      u64 image = first + i;
      // An index out of range may lie on a cycle that never enters it.
      if (image >= len) break;
      u32 high = u32(image >> low_bits), low = u32(image & ((1ull << low_bits) - 1));
      do {
#pragma unroll
        for (u32 k = 0; k < ROUNDS; k += 2) {
          high = round(high, low, keys[k], high_bits);
          low = round(low, high, keys[k + 1], low_bits);
        }
        image = u64(high) << low_bits | low;
      } while (image >= len);
      values.lane[i] = T(image);
    }
    return values;
  }
};

// The grid strides over the output, so a thread works out Philox's round keys once for many packets.
template <typename T, typename Distribution> INLINE void fill(T *out, u64 len, Position position, Distribution distribution) {
  const u64 stride = u64(gridDim.x) * blockDim.x * LANES<T>;
#pragma unroll 1
  for (u64 first = thread_index() * LANES<T>; first < len; first += stride)
    distribution.draw(position, first).store(out + first, len - first);
}

#define FILL(name, Distribution, T) \
  KERNEL name##_##T(T *out, u64 len, Draw draw, Distribution<T> distribution) { fill(out, len, resolve(draw), distribution); }

#define FLOATS(T)                            \
  FILL(uniform, Uniform, T)                  \
  FILL(normal, Normal, T)                    \
  FILL(truncated_normal, TruncatedNormal, T) \
  FILL(bernoulli, Bernoulli, T)
FOR_EACH_FLOAT(FLOATS)
FILL(bernoulli, Bernoulli, u8)
FILL(randint, Integers, u8)
FILL(randint, Integers, u32)
FILL(randint, Integers, i16)
FILL(randint, Integers, i32)
FILL(randint, Integers, i64)
FILL(randperm, Permutation, u32)
FILL(randperm, Permutation, i64)

static_assert(sizeof(Uniform<f32>) == 16 && sizeof(Uniform<f64>) == 32);
static_assert(sizeof(Normal<f32>) == 8 && sizeof(Normal<f64>) == 16);
static_assert(sizeof(TruncatedNormal<f32>) == 40 && sizeof(TruncatedNormal<f64>) == 80);
static_assert(sizeof(Integers<u32>) == 24 && sizeof(Permutation<u32>) == 16 && sizeof(Bernoulli<f32>) == 8);
