// One layer's KV cache: where a slot's entry lives, and how entries are packed into bands for the GEMM.
// attention.h pictures the layout.
#pragma once

#include "tile.h"

namespace radixserve::ISA {

template <class F>
struct KvCache {
  uint32_t* base;
  int num_kv_heads, width;  // width is head_dim, padded to kHeadAlign
  const int words = F::words(width);

  // The address of a slot's key for one head. The value follows the key.
  INLINE uint32_t* entry(int slot, int head) const {
    // A decoding request's slots lie one batch size apart. Rotating each page by a different amount keeps
    // them from all falling into one set of the CPU's cache.
    const unsigned page = unsigned(slot) / kPageSlots, within = (slot + page * (page + 1) / 2) % kPageSlots;
    return base + ((size_t(page) * num_kv_heads + head) * kPageSlots + within) * 2 * words;
  }

  // Stores one entry. In bfloat16, a key's word pairs neighbouring dimensions, since they are K in the GEMM
  // for the scores. A value's word pairs dimensions one vector apart, which pack_values separates with no
  // shuffle.
  template <class Key, class Value>
  void write(int slot, int head, const Key& key, const Value& value) const {
    uint32_t* to = entry(slot, head);
    if constexpr (F::kPerWord == 2) {
      for (int i = 0; i < width; i += kPanel) {
        store(to + i / 2, narrow(key.at(i), key.at(i + kLanes)));
        store(to + words + i / 2, round_to_pairs(value.at(i), value.at(i + kLanes)));
      }
    } else {
      for (int i = 0; i < width; i += kLanes) {
        store(to + i, key.at(i));
        store(to + words + i, value.at(i));
      }
    }
  }

  // Transposes kLanes keys into as many columns of a band.
  INLINE void pack_keys(const uint32_t* const* entries, uint32_t* columns) const {
    for (int w = 0, depth = words; w < depth; w += kLanes) {
      Words square[kLanes];
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { square[i] = load<Words>(entries[i] + w); });
      transpose(square);
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { store(columns + (w + i) * kBand, square[i]); });
    }
  }

  // Packs F::kPerWord values into one word of each column, in bands that are `stride` words apart.
  INLINE void pack_values(const uint32_t* const* entries, uint32_t* word, size_t stride) const {
    const uint32_t *from = entries[0] + words, *next = entries[F::kPerWord - 1] + words;
    const auto pack_panel = [&](uint32_t* to) ALWAYS_INLINE {
      const Words v = load<Words>(from), u = load<Words>(F::kPerWord == 2 ? next : from + kLanes);
      store(to, F::kPerWord == 2 ? join_firsts(v, u) : v);
      store(to + kLanes, F::kPerWord == 2 ? join_seconds(v, u) : u);
      from += F::words(kPanel), next += F::words(kPanel);
    };
    int left = width;
    for (; left >= kBand; left -= kBand, word += stride) pack_panel(word), pack_panel(word + kPanel);
    if (left) pack_panel(word);
  }

  // Multiplies R rows with kLanes keys, straight from their entries, since a block that only one tile reads
  // is not worth packing. It needs F::kDot, and sums in the same order as the micro-kernel.
  template <int R>
  INLINE void multiply_keys(const uint32_t* const* entries, const uint32_t* rows, size_t row_stride,
                            Vec (&sums)[R], EntryPrefetcher& prefetcher) const {
    ROLLED for (int w = 0; w < words; w += kLanes) {
      Words square[kLanes];
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { square[i] = load<Words>(entries[i] + w); });
      transpose(square);
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE {
        if (i % 4 == 0) prefetcher.step();
        unrolled<R>([&](auto r) ALWAYS_INLINE {
          accumulate_pairs(rows + r * row_stride + w + i, square[i], sums[r]);
        });
      });
    }
  }

  // The same for the values: multiplies R rows with P panels of them, from dimension `first` on. The entries
  // take the place of `p.bands`.
  template <int R, int P>
  INLINE void multiply_values(const uint32_t* const* entries, const Gemm& p, int first,
                              EntryPrefetcher& prefetcher) const {
    constexpr int C = 2 * P;
    float* const start = p.sums + first;
    const auto home = [&](int i) ALWAYS_INLINE { return start + i / C * p.sum_stride + i % C * kLanes; };
    Vec sums[R * C];
    unrolled<R * C>([&](auto i) ALWAYS_INLINE { sums[i] = load(home(i)); });
    ROLLED for (int w = 0, at = words + F::words(first); w < p.words; ++w) {
      prefetcher.step();
      unrolled<P>([&](auto panel) ALWAYS_INLINE {
        const Words v = load<Words>(entries[2 * w] + at + panel * kLanes);
        const Words u = load<Words>(entries[2 * w + 1] + at + panel * kLanes);
        const Vec a = (Vec)join_firsts(v, u), b = (Vec)join_seconds(v, u);
        unrolled<R>([&](auto r) ALWAYS_INLINE {
          Vec* const sum = sums + r * C + 2 * panel;
          accumulate<true>(p.rows + r * p.row_stride + w, a, b, sum[0], sum[1]);
        });
      });
    }
    unrolled<R * C>([&](auto i) ALWAYS_INLINE { store(home(i), sums[i]); });
  }
};

}  // namespace radixserve::ISA
