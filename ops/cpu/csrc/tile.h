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
// Fewer rows take more panels, to keep enough independent sums in flight.
constexpr int kTilePanels = 4;
// The columns of one task.
constexpr int kStrip = kTilePanels * kPanel;

// sums = sums * fades + rows @ panels, or with no fades just the product.
struct Product {
  const uint32_t* rows;
  size_t row_stride;
  const uint32_t* panels;
  size_t panel_stride;
  int words;  // the depth to sum over; both sides must be finite up to a whole step
  float* sums;
  size_t sum_stride;
  const Vec* fades = nullptr;  // one for each row
};

// Makes the compiler load through a pointer again, where it would hold on to what it loaded before.
// A tile has no register to spare.
INLINE const uint32_t* afresh(const uint32_t*& pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// R rows with P panels, from panel `first` on.
template <class F, int R, int P, class Fetch>
__attribute__((noinline)) void multiply_tile(const Product& p, int first, Fetch& progress) {
  constexpr int C = 2 * P, kParts = F::row_words(F::kPerWord);
  const auto home = [&](int i) ALWAYS_INLINE {
    return p.sums + i / C * p.sum_stride + first * kPanel + i % C * kLanes;
  };
  Vec sums[R * C] = {};
  if (p.fades) unrolled<R * C>([&](auto i) ALWAYS_INLINE { sums[i] = load(home(i)) * p.fades[i / C]; });
  const uint32_t *rows[R], *panels[P];
  unrolled<R>([&](auto r) ALWAYS_INLINE { rows[r] = p.rows + r * p.row_stride; });
  unrolled<P>([&](auto i) ALWAYS_INLINE { panels[i] = p.panels + (first + i) * p.panel_stride; });

  Fetch fetch = progress;
  for (int left = p.words; left > 0; left -= kStepWords) {
    unrolled<kStepWords * kParts * P>([&](auto i) ALWAYS_INLINE {
      constexpr int word = i / P / kParts, part = i / P % kParts, panel = i % P;
      if constexpr (part == 0 && word == panel % kStepWords) fetch.panel(panels[panel]);
      const auto column = [&](int c) ALWAYS_INLINE {
        const Words v = load<Words>(afresh(panels[panel]) + word * kPanel + c * kLanes);
        return kParts == 1 ? (Vec)v : part ? second_of_pairs(v) : first_of_pairs(v);
      };
      const Vec left_columns = column(0), right_columns = column(1);
      unrolled<R>([&](auto r) ALWAYS_INLINE {
        accumulate<F::kDot>(afresh(rows[r]) + word * kParts + part, left_columns, right_columns,
                            sums[r * C + 2 * panel], sums[r * C + 2 * panel + 1]);
      });
    });
    unrolled<R>([&](auto r) ALWAYS_INLINE { rows[r] += kStepWords * kParts; });
    unrolled<P>([&](auto i) ALWAYS_INLINE { panels[i] += kStepWords * kPanel; });
    fetch.step();
  }
  progress = fetch;
  unrolled<R * C>([&](auto i) ALWAYS_INLINE { store(home(i), sums[i]); });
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
    for (int i = 0; i < round_up(inputs, kGroupInputs); i += kPanel) store_row(to, i, row(i), row(i + kLanes));
  }

  template <int R, int P, class Fetch>
  static INLINE void tile(const Product& p, int first, Fetch& fetch) {
    multiply_tile<Format, R, P>(p, first, fetch);
  }
};

constexpr int tile_panels(int rows, int accumulators = kAccumulators) {
  int panels = kTilePanels;
  while (2 * panels * rows > accumulators) panels /= 2;
  return panels;
}

// R rows with panels [first, end), in the widest tiles that fit.
template <class F, int R, int P = tile_panels(R), class Fetch>
INLINE void multiply(const Product& p, Fetch& fetch, int end, int first = 0) {
  for (; first + P <= end; first += P) F::template tile<R, P>(p, first, fetch);
  if constexpr (P > 1) multiply<F, R, P / 2>(p, fetch, end, first);
}

// Cuts rows [first, end) into tiles of nearly equal height, and calls tile<height>(first row).
template <class Tile>
INLINE void for_each_tile(int first, int end, const Tile& tile) {
  for (int left = ceil_div(end - first, kTileRows); left > 0; --left) {
    const int height = ceil_div(end - first, left);
    unrolled<kTileRows>([&](auto i) {
      if (height == i + 1) tile.template operator()<i + 1>(first);
    });
    first += height;
  }
}

}  // namespace radixserve::ISA
