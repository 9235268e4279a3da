// LayerNorm and RmsNorm. `ops/norm/mod.rs` has the formulas.
#include "rows.cuh"

struct Norm {
  f32 epsilon;
  u32 centres;
};
static_assert(sizeof(Norm) == 8);

// A row's statistics. The mean is kept as a distance from the first value, so that a large offset
// costs no precision.
template <typename T> struct Standard {
  f32 origin = 0, mean = 0, scale = 1;

  template <u32 KEPT> INLINE Standard(Norm norm, const Share<T, KEPT> &share, const Held<T> &x) {
    const auto average = [&](auto term) {
      f32 sum = 0;
      share.for_each([&](Slot slot) {
        const auto values = x[slot];
        for_each_lane<T>(slot, [&](u32 lane) { sum += term((*this)(values.lane[lane])); });
      });
      return share.sum(sum) / f32(share.width);
    };
    if (norm.centres) {
      if (share.width) origin = widen(x.row[0]);
      mean = average([](f32 value) { return value; });
    }
    scale = 1 / sqrtf(average([](f32 value) { return value * value; }) + norm.epsilon);
  }

  INLINE f32 operator()(T value) const { return (widen(value) - origin - mean) * scale; }
};

template <typename T> INLINE void forward(Teams teams, Norm norm, Rows<T> input, const T *weight, const T *bias, T *output) {
  const Share<T> share(teams);
  const Held<T> x(input, share);
  const Standard<T> standard(norm, share, x);
  share.for_each([&](Slot slot) {
    const auto values = x[slot], w = read(weight, slot), b = bias ? read(bias, slot) : Packet<T>{};
    write(output + share.row * teams.width, slot,
          [&](u32 lane) { return fmaf(standard(values.lane[lane]), widen(w.lane[lane]), widen(b.lane[lane])); });
  });
}

// The sums take 8 bytes for each value, so a thread has room for as many as it would hold in f32.
template <typename T> using SummedShare = Share<T, HELD * sizeof(T) / sizeof(f32)>;

// One team's sums over its rows, for each column. `row` is null if they are not wanted.
template <typename T> struct ColumnSums {
  using Sums = Packet<f32, Packet<T>::LANES>;
  f32 *row;
  Sums held[HELD] = {};

  template <typename Term> INLINE void add(Slot slot, bool is_first, Term term) {
    if (slot.held < HELD) {
      UNROLL for (u32 lane = 0; lane < Sums::LANES; lane++) held[slot.held % HELD].lane[lane] += term(lane);
    } else if (row) {
      Sums sums = Sums::load(row + slot.column, is_first ? 0 : slot.left);
      UNROLL for (u32 lane = 0; lane < Sums::LANES; lane++) sums.lane[lane] += term(lane);
      sums.store(row + slot.column, slot.left);
    }
  }

  INLINE void finish(const SummedShare<T> &share) const {
    if (row) share.for_each_held([&](Slot slot) { held[slot.held].store(row + slot.column, slot.left); });
  }
};

// Each team takes every so many rows, and leaves one row of partial sums for the weight and the bias.
template <typename T>
INLINE void backward(Teams teams, Norm norm, Rows<T> input, const T *weight, Rows<T> upstream, T *grad_x,
                     f32 *weight_sums, f32 *bias_sums) {
  const u64 team = Share<T>::team_of(teams), team_count = u64(gridDim.x) * blockDim.x / teams.size;
  ColumnSums<T> of_weight{weight_sums ? weight_sums + team * teams.width : nullptr};
  ColumnSums<T> of_bias{bias_sums ? bias_sums + team * teams.width : nullptr};

  ROLLED for (u64 first = 0; first < teams.rows; first += team_count) {
    const SummedShare<T> share(teams, first + team);
    const Held<T> x(input, share), grad(upstream, share);
    const Standard<T> standard(norm, share, x);
    f32 along = 0, total = 0;
    share.for_each([&](Slot slot) {
      const auto values = x[slot], g = grad[slot], w = read(weight, slot);
      for_each_lane<T>(slot, [&](u32 lane) {
        const f32 weighted = widen(g.lane[lane]) * widen(w.lane[lane]);
        along = fmaf(weighted, standard(values.lane[lane]), along);
        total += weighted;
      });
      of_weight.add(slot, first == 0, [&](u32 lane) { return widen(g.lane[lane]) * standard(values.lane[lane]); });
      of_bias.add(slot, first == 0, [&](u32 lane) { return widen(g.lane[lane]); });
    });
    if (!grad_x) continue;

    along = share.sum(along) / f32(teams.width);
    total = norm.centres ? share.sum(total) / f32(teams.width) : 0;
    share.for_each([&](Slot slot) {
      const auto values = x[slot], g = grad[slot], w = read(weight, slot);
      write(grad_x + share.row * teams.width, slot, [&](u32 lane) {
        const f32 weighted = widen(g.lane[lane]) * widen(w.lane[lane]);
        return fmaf(-along, standard(values.lane[lane]), weighted - total) * standard.scale;
      });
    });
  }
  of_weight.finish(SummedShare<T>(teams));
  of_bias.finish(SummedShare<T>(teams));
}

#define NORM(T)                                                                                                 \
  TEAM_KERNEL norm_##T(Teams teams, Norm norm, Rows<T> x, Rows<T> weight, Rows<T> bias, T *output) {            \
    forward(teams, norm, x, weight.data, bias.data, output);                                                    \
  }                                                                                                             \
  TEAM_KERNEL norm_backward_##T(Teams teams, Norm norm, Rows<T> x, Rows<T> weight, Rows<T> grad, T *grad_x,     \
                                f32 *weight_sums, f32 *bias_sums) {                                             \
    backward(teams, norm, x, weight.data, grad, grad_x, weight_sums, bias_sums);                                \
  }
FOR_EACH_NARROW_FLOAT(NORM)
