// RMSNorm, which is always fused into the operation that reads its result.
#pragma once

#include "vector.h"

namespace radixserve::ISA {

// Reads a row through a norm, or as it is if there is none. Past its end, it reads as zeros.
class NormedRow {
 public:
  NormedRow(const float* x, int width, const Norm& norm) : x_(x), weight_(norm.weight), width_(width) {
    if (!weight_) return;
    Vec squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Vec v = load_first(x + i, width - i);
      squares = fma(v, v, squares);
    }
    scale_ = 1 / std::sqrt(sum_across(squares)[0] / width + norm.eps);
  }

  INLINE Vec at(int i) const {
    const Vec v = load_first(x_ + i, width_ - i);
    return weight_ ? v * scale_ * load_first(weight_ + i, width_ - i) : v;
  }

 private:
  const float *x_, *weight_;
  int width_;
  float scale_ = 1;
};

}  // namespace radixserve::ISA
