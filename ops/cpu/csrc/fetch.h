// What a tile asks memory for while it multiplies. A core can wait for only so many lines at once, so it
// keeps memory busy by asking for each line once, in order, and a few at a step.
#pragma once

#include <vector>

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

// Attention waits for scattered entries, while the products of a large batch leave memory idle. So a thread
// notes where it will read in the next layer's pool, and fetches that as it multiplies, a line at a step.
struct Errands {
  static constexpr size_t kMostWords = 1 << 19;  // what a core can expect to keep in the last-level cache
  struct Cursor {
    const uint32_t *const *next = nullptr, *const *end = nullptr;
    int word = 0, words = 0;  // within an entry, and of one

    INLINE void step() {
      if (next == end) return;
      __builtin_prefetch(*next + word);
      if ((word += kLineWords) == words) word = 0, ++next;
    }
  } cursor;
  const uint32_t* pool = nullptr;
  std::vector<const uint32_t*> entries;

  static Errands& mine() {
    static thread_local Errands errands;
    return errands;
  }

  // Those in `to` that lie as [first, end) do in `from`. What is left of another pool's is dropped.
  void add(const uint32_t* const* first, const uint32_t* const* end, int words, const uint32_t* from,
           const uint32_t* to) {
    if (std::exchange(pool, to) != to) entries.clear();
    if (entries.size() * words >= kMostWords) return;
    const auto added = entries.insert(entries.end(), first, end);
    std::for_each(added, entries.end(), [=](auto& entry) { entry = to + (entry - from); });
    cursor = {entries.data(), entries.data() + entries.size(), 0, words};
  }
};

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

// A type of its own, since even a check for errands costs a long prompt 2%.
struct FetchWithErrands {
  FetchRange weights;
  Errands::Cursor errands;

  INLINE void step() { errands.step(), weights.step(); }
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
