// One layer's keys and values: where a slot lives, and how slots become panels for the product.
#pragma once

#include "tile.h"

namespace radixserve::ISA {

template <class F>
struct Pool {
  uint32_t* base;
  int kv_heads, width;  // a head's padded size
  const int words = F::words(width);

  // A slot's key, which its value follows.
  INLINE uint32_t* entry(int slot, int head) const {
    // A decoding request's slots lie a batch apart. Turning each page keeps them out of one cache set.
    const unsigned page = unsigned(slot) / kPageSlots, within = (slot + page * (page + 1) / 2) % kPageSlots;
    return base + ((size_t(page) * kv_heads + head) * kPageSlots + within) * 2 * words;
  }

  // In bfloat16, a key's words pair neighbouring dimensions, which is the depth of its product.
  // A value's words pair dimensions one vector apart, which pack_values parts with no shuffle.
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

  // kLanes keys become that many columns of a band.
  INLINE void pack_keys(const uint32_t* const* entries, uint32_t* columns) const {
    for (int w = 0, depth = words; w < depth; w += kLanes) {
      Words square[kLanes];
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { square[i] = load<Words>(entries[i] + w); });
      transpose(square);
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { store(columns + (w + i) * kBand, square[i]); });
    }
  }

  // F::kPerWord values become one word of each column, in bands that are `stride` words apart.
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

  // Where F::kDot, these two sum as a tile does, but straight from the entries. A block that only one tile
  // reads is not worth packing. First, R rows with kLanes keys.
  template <int R>
  INLINE void multiply_keys(const uint32_t* const* entries, const uint32_t* rows, size_t row_stride,
                            Vec (&sums)[R], FetchList& fetch) const {
    ROLLED for (int w = 0; w < words; w += kLanes) {
      Words square[kLanes];
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE { square[i] = load<Words>(entries[i] + w); });
      transpose(square);
      unrolled<kLanes>([&](auto i) ALWAYS_INLINE {
        if (i % 4 == 0) fetch.step();
        unrolled<R>([&](auto r) ALWAYS_INLINE {
          accumulate_pairs(rows + r * row_stride + w + i, square[i], sums[r]);
        });
      });
    }
  }

  // And with P panels of the values, from dimension `first` on. They stand in for `p.bands`.
  template <int R, int P>
  INLINE void multiply_values(const uint32_t* const* entries, const Product& p, int first,
                              FetchList& fetch) const {
    constexpr int C = 2 * P;
    float* const start = p.sums + first;
    const auto home = [&](int i) ALWAYS_INLINE { return start + i / C * p.sum_stride + i % C * kLanes; };
    Vec sums[R * C];
    unrolled<R * C>([&](auto i) ALWAYS_INLINE { sums[i] = load(home(i)); });
    ROLLED for (int w = 0, at = words + F::words(first); w < p.words; ++w) {
      fetch.step();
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
