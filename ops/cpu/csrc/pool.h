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
};

}  // namespace radixserve::ISA
