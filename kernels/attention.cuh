// Tiled attention. Each warp owns some rows of one result and walks over the other sequence a tile at a
// time, while the next tile is copied in. No sum crosses warps, so there are no atomics and every run gives
// the same bits.
//
// A kernel for heads of size D takes any smaller multiple of 8, and pads it with zeros in shared memory.
//
// The host chooses the number of warps, and sizes the shared memory from `STEP`, `FORWARD_STEP`,
// `FORWARD_R` and `BACKWARD_R`: see src/ops/attention/cuda/plan.rs.
#pragma once

#include "attention_backward.cuh"
#include "attention_forward.cuh"

#define ATTENTION_KERNEL KERNEL __launch_bounds__(attention::THREADS, 2)

#define ATTENTION_HEAD_SIZE(T, D)                                                                   \
  ATTENTION_KERNEL attention_forward_##D##_##T(                                                     \
      const attention::Problem<T> p, const attention::Schedule schedule, T *out,                    \
      attention::Softmax *softmax) {                                                                \
    attention::forward<T, D>(p, schedule, out, softmax);                                            \
  }                                                                                                 \
  ATTENTION_KERNEL attention_backward_queries_##D##_##T(                                            \
      const attention::Problem<T> p, const attention::Schedule schedule,                            \
      const attention::View<T> grad, const T *out, const attention::Softmax *softmax,               \
      attention::SoftmaxGradient *rows, T *grad_q) {                                                \
    attention::backward_queries<T, D>(p, schedule, grad, out, softmax, rows, grad_q);               \
  }                                                                                                 \
  ATTENTION_KERNEL attention_backward_keys_##D##_##T(                                               \
      const attention::Problem<T> p, const attention::Schedule schedule,                            \
      const attention::View<T> grad, const attention::SoftmaxGradient *rows, T *grad_k,             \
      T *grad_v) {                                                                                  \
    attention::backward_keys<T, D>(p, schedule, grad, rows, grad_k, grad_v);                        \
  }

// Each dtype is a module of its own, so that the driver compiles only the one that a program uses.
#define ATTENTION(T)                                                                                \
  ATTENTION_HEAD_SIZE(T, 32) ATTENTION_HEAD_SIZE(T, 64) ATTENTION_HEAD_SIZE(T, 128) ATTENTION_HEAD_SIZE(T, 256)
