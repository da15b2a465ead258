// The one matrix product, used by linear layers and by both halves of attention.
//
// Each output is a single chain of multiply-adds over its inputs in ascending order, whatever the
// tile's shape. That is why a row's result never depends on the rows beside it.
#pragma once

#include "vector.h"

namespace radixserve::ISA {

// A panel is two vectors of columns: with six rows, that fills the registers of AVX2.
constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = 6;
// Fewer rows take more panels, to keep enough independent sums in flight.
constexpr int kTilePanels = 4;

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
};

struct Product {
  const uint32_t* rows;
  size_t row_stride;
  const uint32_t* panels;
  size_t panel_stride;
  int words;  // the depth to sum over
  // While reading word w of a panel, fetch `ahead + w * ahead_step` words past the panel's start.
  size_t ahead = 0, ahead_step = 0;
};

template <class F, int R, int P, bool kPrefetch>
INLINE void multiply(const Product& p, const uint32_t* panels, Vec (&sums)[R][2 * P]) {
  const uint32_t *rows = p.rows, *ahead = panels + p.ahead;
  for (int w = p.words; w > 0; --w, panels += kPanel, rows += F::row_words(F::kPerWord)) {
    if constexpr (kPrefetch) {
      UNROLL for (int c = 0; c < P; ++c) {
        UNROLL for (int line = 0; line < kPanel; line += 16) {
          __builtin_prefetch(ahead + c * p.panel_stride + line, 0, 2);
        }
      }
      ahead += p.ahead_step;
    }
    UNROLL for (int part = 0; part < F::row_words(F::kPerWord); ++part) {
      // Hides that both parts read the same words: keeping them would spill the sums.
      const uint32_t* from = panels;
      asm volatile("" : "+r"(from));
      const auto column = [&](int c) {
        const Words v = load<Words>(from + c / 2 * p.panel_stride + c % 2 * kLanes);
        if (F::kDot || F::kPerWord == 1) return (Vec)v;
        return part ? second_of_pairs(v) : first_of_pairs(v);
      };
      const auto row = [&](int r) {
        const uint32_t* at = rows + r * p.row_stride + part;
        return F::kDot ? (Vec)(*at + Words{}) : splat(load<float>(at));
      };
      const auto add = [&](int r, int c, Vec x, Vec y) {
        if constexpr (F::kDot) {
          sums[r][c] = dot_pairs((Words)x, (Words)y, sums[r][c]);
        } else {
          sums[r][c] = fma(x, y, sums[r][c]);
        }
      };
      // The shorter side of the tile stays in registers while the longer one passes by.
      if constexpr (R < 2 * P) {
        Vec held[R];
        UNROLL for (int r = 0; r < R; ++r) held[r] = row(r);
        UNROLL for (int c = 0; c < 2 * P; ++c) {
          const Vec y = column(c);
          UNROLL for (int r = 0; r < R; ++r) add(r, c, held[r], y);
        }
      } else {
        Vec held[2 * P];
        UNROLL for (int c = 0; c < 2 * P; ++c) held[c] = column(c);
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec x = row(r);
          UNROLL for (int c = 0; c < 2 * P; ++c) add(r, c, x, held[c]);
        }
      }
    }
  }
}

constexpr int tile_panels(int rows) {
  int panels = kTilePanels;
  while (2 * panels * rows > kAccumulators) panels /= 2;
  return panels;
}

// Multiplies R rows with panels [first, end). Sums begin at start(row, column), and go to
// finish(row, column, two vectors) a panel at a time.
template <class F, int R, bool kPrefetch, int P = tile_panels(R), class Start, class Finish>
INLINE void sweep(const Product& p, int first, int end, const Start& start, const Finish& finish) {
  for (; first + P <= end; first += P) {
    Vec sums[R][2 * P];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < 2 * P; ++c) sums[r][c] = start(r, first * kPanel + c * kLanes);
    }
    multiply<F, R, P, kPrefetch>(p, p.panels + first * p.panel_stride, sums);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < P; ++c) {
        finish(r, (first + c) * kPanel, sums[r][2 * c], sums[r][2 * c + 1]);
      }
    }
  }
  if constexpr (P > 1) sweep<F, R, kPrefetch, P / 2>(p, first, end, start, finish);
}

// Cuts rows [first, end) into tiles of nearly equal height, and calls tile<height>(first row).
template <class Tile>
INLINE void for_each_tile(int first, int end, const Tile& tile) {
  for (int left = ceil_div(end - first, kTileRows); left > 0; --left) {
    const int height = ceil_div(end - first, left);
    [&]<int... I>(std::integer_sequence<int, I...>) {
      ((height == I + 1 ? tile.template operator()<I + 1>(first) : void()), ...);
    }(std::make_integer_sequence<int, kTileRows>{});
    first += height;
  }
}

}  // namespace radixserve::ISA
