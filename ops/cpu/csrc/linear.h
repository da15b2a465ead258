// out = residual + gate(norm(x) @ weight + bias), each part but the product optional.
#pragma once

#include "norm.h"
#include "tile.h"

namespace radixserve::ISA {

// A block of rows stays in the second-level cache while the weights pass by.
constexpr int kBlockRows = 16 * kTileRows;
// With a single tile of rows the product waits for memory, and fetches this far down each panel.
constexpr size_t kStreamAheadWords = 256;

INLINE Vec silu(Vec x) {
  const Vec decay = exp2(-max(x, -x) * kLog2E);
  return x * (x < 0 ? decay : splat(1)) / (1 + decay);
}

template <class F>
struct Linear {
  const LinearArgs& a;
  const int rows = a.rows->size, inputs = a.weight.inputs, outputs = a.weight.outputs;
  const int words = F::words(inputs);
  const int panels = ceil_div(outputs, a.gated ? kLanes : kPanel);
  // The extra cache line keeps a tile's rows in different cache sets.
  const size_t row_stride = F::row_words(round_up(inputs, 32)) + 16;
  uint32_t* const prepared = scratch<uint32_t, Linear>(rows * row_stride);

  void prepare(int row) const {
    const NormedRow x(a.x + size_t(row) * inputs, inputs, a.norm);
    for (int i = 0; i < inputs; i += kPanel) {
      F::store_row(prepared + row * row_stride, i, x.at(i), x.at(i + kLanes));
    }
  }

  INLINE void write(int row, int column, Vec v) const {
    const size_t at = size_t(row) * outputs + column;
    if (a.residual) v += load_first(a.residual + at, outputs - column);
    store_first(a.out + at, v, outputs - column);
  }

  // Sums wait in memory for this, which keeps its code out of every tile.
  void finish(int row, int height, int first, int end, const Vec (*sums)[2 * kTilePanels]) const {
    for (int r = 0; r < height; ++r) {
      for (int panel = first; panel < end; ++panel) {
        const Vec* v = sums[r] + 2 * (panel - first);
        if (a.gated) {
          write(row + r, panel * kLanes, silu(v[0]) * v[1]);
        } else {
          write(row + r, panel * kPanel, v[0]);
          write(row + r, panel * kPanel + kLanes, v[1]);
        }
      }
    }
  }

  void multiply_block(int first_row, int end_row, int first, int end) const {
    Product p{nullptr, row_stride, a.weight.panels, size_t(words) * kPanel, words};
    const int tiles = ceil_div(end_row - first_row, kTileRows);
    // Between them, the tiles fetch the next task's panels, each its own part.
    p.ahead = tiles == 1 ? kStreamAheadWords : kTilePanels * p.panel_stride;
    p.ahead_step = ceil_div(kPanel, tiles);
    for_each_tile(first_row, end_row, [&]<int R>(int row) __attribute__((noinline)) {
      Vec sums[R][2 * kTilePanels];
      p.rows = prepared + row * row_stride;
      sweep<F, R, true>(
          p, first, end, [&](int, int column) { return a.bias ? load(a.bias + column) : Vec{}; },
          [&](int r, int column, Vec x, Vec y) {
            Vec* to = sums[r] + (column - first * kPanel) / kLanes;
            to[0] = x, to[1] = y;
          });
      finish(row, R, first, end, sums);
      p.ahead += p.ahead_step * words;
    });
  }

  void run(Threads& threads) const {
    threads.for_each(ceil_div(rows, kTileRows), [&](int tile) {
      const int end = std::min(rows, (tile + 1) * kTileRows);
      for (int row = tile * kTileRows; row < end; ++row) prepare(row);
    });
    if (rows == 0) return;
    const int blocks = ceil_div(rows, kBlockRows), strips = ceil_div(panels, kTilePanels);
    const int height = round_up(ceil_div(rows, blocks), kTileRows);
    threads.for_each(blocks * strips, [&](int task) {
      const int row = task / strips * height, panel = task % strips * kTilePanels;
      multiply_block(row, std::min(rows, row + height), panel, std::min(panels, panel + kTilePanels));
    });
  }
};

inline void linear(Threads& threads, const LinearArgs& a) {
  a.weight.bfloat16 ? Linear<Format<true>>{a}.run(threads) : Linear<Format<false>>{a}.run(threads);
}

}  // namespace radixserve::ISA
