// MXFP4 and FP8 weights: their packed layout, and their exact decoding to bfloat16 words.
//
// A weight is stored as strips of four panels (tile.h). A strip is one stream of blocks along K, and a block
// covers kBlockInputs inputs of all the strip's columns:
//
//                 <--------------- one strip: kStrip columns --------------->
//                     panel 0        panel 1        panel 2        panel 3
//                +--------------+--------------+--------------+--------------+
//     block 0    | scales: one word for each column                          |
//                +--------------+--------------+--------------+--------------+
//        unit 0  |   1 vector   |   1 vector   |   1 vector   |   1 vector   |
//        unit 1  |     ...      |              |              |              |
//        ...     |              |              |              |              |
//                +--------------+--------------+--------------+--------------+
//     block 1    | scales ...                                                |
//
// Memory runs from left to right, and then down. A unit is 16 bits of each column:
//
//                a unit holds    units in a block    a word of scales holds
//     MXFP4      4 inputs        32                  4 exponents, one for each group of kGroupInputs inputs
//     FP8        2 inputs        64                  1 float32 for the whole block
//
// Decoding looks up the low and the high byte of each number's bfloat16 in two tables, and interleaves them.
#pragma once

#include <bit>

#include "tile.h"

namespace radixserve::ISA {

constexpr int kStripPanels = 4, kStrip = kStripPanels * kPanel;

// Builds a table for `look_up` from entry(0) to entry(15).
template <class Entry>
INLINE Bytes table_of(Entry entry) {
  return [&]<int... I>(std::integer_sequence<int, I...>) ALWAYS_INLINE {
    return Bytes{uint8_t(entry(I % 16))...};
  }(std::make_integer_sequence<int, sizeof(Bytes)>{});
}

constexpr int bfloat16_bits(float x) { return std::bit_cast<uint32_t>(x) >> 16; }
INLINE Bytes high_nibbles(Bytes b) { return (Bytes)((Words)b >> 4) & 15; }

// MXFP4. The tables hold each number at the highest scale. A saturating subtraction from the exponent then
// brings it down to its group's scale, and leaves zero as zero.
struct Mxfp4 {
  static constexpr Encoding kEncoding = Encoding::kMxfp4;
  static constexpr int kUnitWords = 2;
  // Outside this range of scales, a decoded number would not be a normal bfloat16.
  static constexpr int kLowestScale = 2, kHighestScale = 252;

  // Moves the first two inputs to the low nibbles, and the other two to the high nibbles.
  static uint16_t pack_unit(uint16_t u) { return (u & 0xf00f) | (u >> 4 & 0x00f0) | (u << 4 & 0x0f00); }

  // Packs one byte for each group of a block: how far the group's scale lies below the highest.
  static uint32_t pack_scales(const void* scales, size_t row, int inputs, int first) {
    const int groups = ceil_div(inputs, kGroupInputs);
    const uint8_t* from = static_cast<const uint8_t*>(scales) + row * groups;
    uint32_t word = 0;
    for (int g = first / kGroupInputs, shift = 0; g < groups && shift < 32; ++g, shift += 8) {
      word |= uint32_t(kHighestScale - std::clamp<int>(from[g], kLowestScale, kHighestScale)) << shift;
    }
    return word;
  }

  static INLINE Words group_scale(Words scales, int group) {
    const Words drop = scales >> 8 * group & 255;
    return drop << 7 | drop << 23;
  }
  static INLINE Vec block_scale(const uint32_t*) { return splat(1); }

  static constexpr int entry(int code) {
    constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (code % 8 == 0) return 0;
    return bfloat16_bits(kMagnitudes[code % 8]) + ((kHighestScale - 127) << 7) + (code / 8 << 15);
  }

  static INLINE void decode(Bytes unit, int word, const Words* scales, Words& left, Words& right) {
    const Bytes codes = word ? high_nibbles(unit) : unit & 15;
    interleave(look_up(table_of([](int i) { return entry(i); }), codes),
               look_up(table_of([](int i) { return entry(i) >> 8; }), codes), left, right);
    left = subtract_halves(left, scales[0]), right = subtract_halves(right, scales[1]);
  }
};

// FP8 (E4M3). A normal number becomes a bfloat16 by shifting its bits and adding a bias to its exponent. The
// tables hold what to add: that bias, or for each of the eight subnormal numbers, the difference between its
// shifted bits and its value.
struct Fp8 {
  static constexpr Encoding kEncoding = Encoding::kFp8;
  static constexpr int kUnitWords = 1;
  static constexpr int kSubnormals = 8;

  static uint16_t pack_unit(uint16_t u) { return u; }

  static uint32_t pack_scales(const void* scales, size_t row, int inputs, int first) {
    return static_cast<const uint32_t*>(scales)[row * ceil_div(inputs, kBlockInputs) + first / kBlockInputs];
  }

  // A scaled number would not be an exact bfloat16, so the scale is applied to each block's sum instead.
  static INLINE Words group_scale(Words, int) { return Words{}; }
  static INLINE Vec block_scale(const uint32_t* scales) { return load(scales); }

  static constexpr int entry(int code) {
    return code < kSubnormals ? bfloat16_bits(code * 0x1p-9f) : (127 - 7) << 7;
  }

  static INLINE void decode(Bytes unit, int, const Words*, Words& left, Words& right) {
    const Bytes magnitude = unit & 0x7f;
    const Bytes code = magnitude > kSubnormals ? Bytes{} + kSubnormals : magnitude;
    const Bytes low = look_up(table_of([](int i) { return entry(i) - (i % kSubnormals << 4); }), code);
    const Bytes high = look_up(table_of([](int i) { return entry(i) >> 8; }), code);
    interleave(low + ((Bytes)((Words)unit << 4) & 0xf0), (high + high_nibbles(magnitude)) | (unit & 0x80),
               left, right);
  }
};

template <class E>
constexpr size_t strip_words(int inputs) {
  return size_t(column_bytes(E::kEncoding, inputs)) * kStrip / 4;
}

// The place of a column's 16 bits within a unit, chosen so that `interleave` yields the columns in order.
constexpr int place_in_unit(int column) {
  return column / kPanel * kPanel + column % kLanes / 4 * 8 + column % kPanel / kLanes * 4 + column % 4;
}

template <class E>
void pack_strip(const PackArgs& a, int strip) {
  constexpr int kBlockUnits = kBlockInputs / 2 / E::kUnitWords;
  const int row_bytes = a.inputs / E::kUnitWords, outputs = a.rows / (1 + a.gated);
  uint32_t* block = a.out + strip * strip_words<E>(a.inputs);
  for (int first = 0; first < a.inputs; first += kBlockInputs, block += strip_words<E>(kBlockInputs)) {
    const int bytes = std::min(kBlockInputs, a.inputs - first) / E::kUnitWords;
    for (int c = 0; c < kStrip; ++c) {
      const int column = strip * kStrip + c;
      const int output = a.gated ? column / kPanel * kLanes + column % kLanes : column;
      if (output >= outputs) continue;
      const size_t row = output + (a.gated && column % kPanel >= kLanes ? outputs : 0);
      block[c] = E::pack_scales(a.scales, row, a.inputs, first);
      const uint8_t* from = a.data + row * row_bytes + first / E::kUnitWords;
      uint16_t units[kBlockUnits] = {};
      prefetch<sizeof units / 4>(from + bytes);
      std::memcpy(units, from, bytes);
      for (uint16_t& unit : units) unit = E::pack_unit(unit);
      uint16_t* to = reinterpret_cast<uint16_t*>(block + kStrip) + place_in_unit(c);
      for (int u = 0; u < ceil_div(bytes, 2); ++u) to[u * kStrip] = units[u];
    }
  }
}

inline void pack(Threads& threads, const PackArgs& a) {
  threads.for_each(ceil_div(a.rows, kStrip), [&](int strip) {
    a.encoding == Encoding::kMxfp4 ? pack_strip<Mxfp4>(a, strip) : pack_strip<Fp8>(a, strip);
  });
}

}  // namespace radixserve::ISA
