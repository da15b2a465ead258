// Activation functions. Each is fused into the operation that produces its input.
#pragma once

#include "vector.h"

namespace radixserve::ISA {

// x * sigmoid(gate). The exponent is never positive, so nothing overflows.
INLINE Vec gated(Vec x, Vec gate) {
  const Vec decay = exp2(-max(gate, -gate) * kLog2E);
  return x * (gate < 0 ? decay : splat(1)) / (1 + decay);
}

INLINE Vec silu(Vec x) { return gated(x, x); }
INLINE float sigmoid(float x) { return gated(splat(1), splat(x))[0]; }

// GELU's tanh approximation, computed through 1 + tanh(y) = 2 sigmoid(2 y).
INLINE Vec gelu(Vec x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  return gated(x, kTwiceRootOfTwoOverPi * fma(kCubic * x * x, x, x));
}

// The clamped SwiGLU of gpt-oss.
INLINE Vec clamped(Vec gates, Vec values) {
  constexpr float kClamp = 7, kSlope = 1.702f;
  const auto capped = [](Vec x) { return x > kClamp ? splat(kClamp) : x; };
  gates = capped(gates);
  return gated(gates, kSlope * gates) * (1 - capped(-capped(values)));
}

INLINE Vec activate(Activation activation, Vec gates, Vec values) {
  if (activation == Activation::kClamped) return clamped(gates, values);
  return (activation == Activation::kGelu ? gelu(gates) : silu(gates)) * values;
}

}  // namespace radixserve::ISA
