// What a tile asks memory for while it multiplies. A core can wait for only so many lines at once, so it
// keeps memory busy by asking for each line once, in order, and a few at a step.
#pragma once

#include "vector.h"

namespace radixserve::ISA {

constexpr int kLineWords = 16;
// What covers memory's latency.
constexpr int kAheadWords = 2048;
// Tokens' activations lie pages apart, where the processor does not fetch ahead by itself.
constexpr int kTokensAhead = 4;

template <int kWords>
INLINE void prefetch(const void* from) {
  UNROLL for (int w = 0; w < kWords; w += kLineWords)
      __builtin_prefetch(static_cast<const uint32_t*>(from) + w);
}

INLINE void prefetch(const void* from, int words) {
  ROLLED for (int w = 0; w < words; w += kLineWords)
      __builtin_prefetch(static_cast<const uint32_t*>(from) + w);
}

// Weights, which lie in the order of their use.
struct FetchRange {
  const uint32_t *next, *end;
  int pace;  // words a step

  INLINE void step() {
    ROLLED for (const uint32_t* stop = std::min(next + pace, end); next < stop; next += kLineWords) {
      prefetch<kLineWords>(next);
    }
  }
};

// Keys and values, from a list of entries.
struct FetchList {
  static constexpr int kPieceWords = 2 * kLineWords;  // the least that an entry takes
  const uint32_t *const *next, *const *end;
  int words;  // of an entry

  INLINE void fetch_one() {
    const uint32_t* entry = *next++;
    ROLLED for (const uint32_t* stop = entry + words; entry != stop; entry += kPieceWords)
        prefetch<kPieceWords>(entry);
  }
  INLINE void step() {
    if (next != end) fetch_one();
  }
};

}  // namespace radixserve::ISA
