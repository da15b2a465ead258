// RoPE. Each token's cosines and sines are computed once a step, and every layer applies them to its heads.
#pragma once

#include "norm.h"

namespace radixserve::ISA {

inline void rotary(Threads& threads, const RotaryArgs& a) {
  threads.for_each(a.positions->size, [&](int token) {
    float* out = a.out + size_t(token) * 2 * a.pairs;
    for (int i = 0; i < a.pairs; ++i) {
      const float angle = (*a.positions)[token] * a.frequencies[i];
      out[i] = std::cos(angle) * a.scale;
      out[a.pairs + i] = std::sin(angle) * a.scale;
    }
  });
}

// One query or key head, normed, rotated and padded with zeros.
struct RotatedHead {
  alignas(64) float values[kMaxHeadDim];

  INLINE RotatedHead(const float* x, int head_dim, const Norm& norm, const float* angles, int pairs) {
    const NormedRow row(x, head_dim, norm);
    for (int i = 0; i < round_up(head_dim, kHeadAlign); i += kLanes) store(values + i, row.at(i));
    for (int i = 0; i < pairs; i += kLanes) {
      const int left = pairs - i;
      const Vec u = load_first(values + i, left), v = load_first(values + pairs + i, left);
      const Vec cos = load_first(angles + i, left), sin = load_first(angles + pairs + i, left);
      store_first(values + i, u * cos - v * sin, left);
      store_first(values + pairs + i, v * cos + u * sin, left);
    }
  }

  INLINE Vec at(int i) const { return load(values + i); }
};

}  // namespace radixserve::ISA
