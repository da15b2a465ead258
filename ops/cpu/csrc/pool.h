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
    const size_t page = unsigned(slot) / kPageSlots, within = unsigned(slot) % kPageSlots;
    return base + ((page * kv_heads + head) * kPageSlots + within) * 2 * words;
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

  // Panels of [words, keys]. `entries` must be readable up to a whole panel past `count`.
  void pack_keys(const uint32_t* const* entries, int count, uint32_t* panels) const {
    const int depth = words;
    for (int key = 0; key < round_up(count, kPanel); key += kLanes) {
      uint32_t* to = panels + key / kPanel * depth * kPanel + key % kPanel;
      for (int w = 0; w < depth; w += 4) {
        Words columns[4];
        transpose_quads(entries + key, w, columns);
        UNROLL for (int c = 0; c < 4; ++c) store(to + (w + c) * kPanel, columns[c]);
      }
    }
  }

  // Panels of [keys in words, dimensions], `stride` words apart.
  void pack_values(const uint32_t* const* entries, int count, uint32_t* panels, size_t stride) const {
    const int depth = words;
    for (int key = 0; key < round_up(count, kStepWords * F::kPerWord); key += F::kPerWord) {
      const uint32_t *from = entries[key] + depth, *next = entries[key + F::kPerWord - 1] + depth;
      uint32_t* to = panels + key / F::kPerWord * kPanel;
      for (int w = 0; w < depth; w += F::words(kPanel), to += stride) {
        const Words v = load<Words>(from + w);
        if constexpr (F::kPerWord == 2) {
          const Words u = load<Words>(next + w);
          store(to, join_firsts(v, u));
          store(to + kLanes, join_seconds(v, u));
        } else {
          store(to, v);
          store(to + kLanes, load<Words>(from + w + kLanes));
        }
      }
    }
  }
};

}  // namespace radixserve::ISA
