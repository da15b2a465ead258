// The one matrix product, used by linear layers and by both halves of attention.
//
// Each output is a single chain of multiply-adds over its inputs in ascending order, whatever the
// tile's shape. That is why a row's result never depends on the rows beside it.
#pragma once

#include "fetch.h"

namespace radixserve::ISA {

// A panel is two vectors of columns: with six rows, that fills the registers of AVX2.
constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = 6;
// Two panels, the most that a tile takes, lie side by side as a band. Memory is fastest as one stream.
constexpr int kBand = 2 * kPanel;

// Where a column starts, among bands that are `stride` words apart.
constexpr size_t column_at(unsigned column, size_t stride) {
  return column / kBand * stride + column % kBand;
}

// sums = rows @ bands, or if it `continues`, the chains go on from the sums.
struct Product {
  const uint32_t* rows;
  size_t row_stride;
  const uint32_t* bands;  // each [words, kBand]
  size_t band_stride;
  int words;  // the depth to sum over; both sides must be finite up to a whole step
  float* sums;
  size_t sum_stride;
  bool continues = false;
};

// Makes the compiler load through a pointer again, where it would hold on to what it loaded before.
// A tile has no register to spare.
INLINE const uint32_t* afresh(const uint32_t*& pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// How weights, keys and values are stored, and the form in which rows are multiplied with them.
template <bool kBf16>
struct Format {
  static constexpr int kPerWord = kBf16 ? 2 : 1;
  static constexpr bool kDot = kBf16 && kDotBf16;

  static constexpr int words(int values) { return ceil_div(values, kPerWord); }
  // Rows stay float32, unless the processor multiplies bfloat16 directly.
  static constexpr int row_words(int values) { return kDot ? words(values) : values; }

  // Writes values [at, at + kPanel) of a row.
  static INLINE void store_row(uint32_t* row, int at, Vec a, Vec b) {
    if constexpr (kDot) {
      store(row + at / 2, narrow(a, b));
    } else {
      store(row + at, a);
      store(row + at + kLanes, b);
    }
  }

  // Writes a whole row, of which row(i) gives the vector from value i on.
  template <class Row>
  static INLINE void prepare(uint32_t* to, const Row& row, int inputs) {
    for (int i = 0; i < round_up(inputs, kGroupInputs); i += kPanel)
      store_row(to, i, row(i), row(i + kLanes));
  }

  // R rows with P panels, from panel `first` on.
  template <int R, int P, class Fetch>
  __attribute__((noinline)) static void tile(const Product& p, int first, Fetch& progress) {
    constexpr int C = 2 * P, kParts = row_words(kPerWord);
    float* const home = p.sums + first * kPanel;
    const size_t stride = p.sum_stride;
    Vec sums[R * C] = {};
    if (p.continues) {
      unrolled<R * C>([&](auto i) ALWAYS_INLINE { sums[i] = load(home + i / C * stride + i % C * kLanes); });
    }
    const uint32_t *rows[R], *band = p.bands + column_at(first * kPanel, p.band_stride);
    unrolled<R>([&](auto r) ALWAYS_INLINE { rows[r] = p.rows + r * p.row_stride; });

    Fetch fetch = progress;
    for (int left = p.words; left > 0; left -= kStepWords) {
      fetch.step();
      unrolled<kStepWords * kParts>([&](auto i) ALWAYS_INLINE {
        constexpr int word = i / kParts, part = i % kParts;
        // The registers that the sums leave hold this many panels' columns.
        constexpr int kHeld = kLanes == 8 ? 1 : P;
        unrolled<P / kHeld>([&](auto group) ALWAYS_INLINE {
          Vec columns[2 * kHeld];
          unrolled<2 * kHeld>([&](auto c) ALWAYS_INLINE {
            const Words v = load<Words>(afresh(band) + word * kBand + group * kPanel + c * kLanes);
            columns[c] = kParts == 1 ? (Vec)v : part ? second_of_pairs(v) : first_of_pairs(v);
          });
          unrolled<R>([&](auto r) ALWAYS_INLINE {
            const uint32_t* x = afresh(rows[r]) + i;
            unrolled<kHeld>([&](auto panel) ALWAYS_INLINE {
              constexpr int at = r * C + 2 * (group + panel);
              accumulate<kDot>(x, columns[2 * panel], columns[2 * panel + 1], sums[at], sums[at + 1]);
            });
          });
        });
      });
      unrolled<R>([&](auto r) ALWAYS_INLINE { rows[r] += kStepWords * kParts; });
      band += kStepWords * kBand;
    }
    progress = fetch;
    unrolled<R * C>([&](auto i) ALWAYS_INLINE { store(home + i / C * stride + i % C * kLanes, sums[i]); });
  }
};

constexpr int tile_panels(int rows, int accumulators = kAccumulators, int most = 2) {
  return 2 * most * rows > accumulators ? tile_panels(rows, accumulators, most / 2) : most;
}

// R rows with panels [first, end), in the widest tiles that fit. An odd panel must come alone.
template <class F, int R, int P = tile_panels(R), class Fetch>
INLINE void multiply(const Product& p, Fetch& fetch, int end, int first = 0) {
  for (; first + P <= end; first += P) F::template tile<R, P>(p, first, fetch);
  if constexpr (P > 1) multiply<F, R, P / 2>(p, fetch, end, first);
}

// Cuts rows [first, end) into tiles of nearly equal height, and calls tile<height>(first row).
template <class Tile>
INLINE void for_each_tile(int first, int end, const Tile& tile) {
  const int tiles = ceil_div(end - first, kTileRows), tallest = ceil_div(end - first, tiles);
  const int shorter_from = end - (tiles * tallest - (end - first)) * (tallest - 1);
  while (first < end) {
    const int height = tallest - (first >= shorter_from);
    unrolled<kTileRows>([&](auto i) ALWAYS_INLINE {
      if (height == i + 1) tile.template operator()<i + 1>(first);
    });
    first += height;
  }
}

}  // namespace radixserve::ISA
