// What a tile asks memory for while it multiplies. Fetching a few lines a step keeps memory busy
// beside the arithmetic, where a burst would stall the core.
#pragma once

#include "vector.h"

namespace radixserve::ISA {

constexpr int kLineWords = 16;

template <int kWords>
INLINE void prefetch(const void* from) {
  UNROLL for (int w = 0; w < kWords; w += kLineWords) {
    __builtin_prefetch(static_cast<const uint32_t*>(from) + w, 0, 2);
  }
}

// Weights, which lie a known distance past those in use.
struct FetchAhead {
  ptrdiff_t distance, drift;  // in words: the distance changes by `drift` each step

  INLINE void panel(const uint32_t* in_use) const { prefetch<kStepWords * 2 * kLanes>(in_use + distance); }
  INLINE void step() { distance += drift; }
};

// Quantized weights, while the tile is busy with a decoded copy of those before them.
struct FetchEvenly {
  static constexpr int kTurnWords = 2 * kLanes;
  const uint32_t* next;
  int pace;  // in words, at most kTurnWords

  INLINE void panel(const uint32_t*) {
    prefetch<kTurnWords>(next);
    next += pace;
  }
  INLINE void step() const {}
};

// Keys and values, from a list of pieces.
struct FetchList {
  static constexpr int kPieceWords = 64;
  const uint32_t *const *next, *const *end;

  INLINE void panel(const uint32_t*) {
    UNROLL for (int w = 0; w < kStepWords * 2 * kLanes; w += kPieceWords) {
      if (next != end) prefetch<kPieceWords>(*next++);
    }
  }
  INLINE void step() const {}
  void finish() {
    while (next != end) panel(nullptr);
  }
};

}  // namespace radixserve::ISA
