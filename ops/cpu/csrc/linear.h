// out = residual + gate(norm(x) @ weight + bias), each part but the product optional.
#pragma once

#include "activation.h"
#include "norm.h"
#include "tile.h"

namespace radixserve::ISA {

// A block of rows stays in the second-level cache while the weights pass by.
constexpr int kBlockRows = 16 * kTileRows;
// With a single tile of rows the product waits for memory, and fetches this far down each panel.
constexpr size_t kStreamAheadWords = 256;

template <class F>
struct Linear {
  const LinearArgs& a;
  const int rows = a.rows->size, inputs = a.weight.inputs, outputs = a.weight.outputs;
  const int words = round_up(F::words(inputs), kStepWords);
  const bool gated = a.weight.activation != Activation::kNone;
  const int panels = ceil_div(outputs, gated ? kLanes : kPanel);
  // The extra cache line keeps a tile's rows in different cache sets.
  const size_t row_stride = F::row_words(round_up(inputs, 32)) + kLineWords;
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

  INLINE void fetch_outputs(int row, int panel) const {
    const size_t at = size_t(row) * outputs + panel * (gated ? kLanes : kPanel);
    prefetch<kTilePanels * kPanel / 2>(a.out + at);
    if (!gated) prefetch<kTilePanels * kPanel / 2>(a.out + at + kTilePanels * kPanel / 2);
    if (a.residual) prefetch<kTilePanels * kPanel>(a.residual + at);
  }

  void finish(int row, int first, int count, const float* sums) const {
    for (int panel = first; panel < first + count; ++panel, sums += kPanel) {
      Vec x = load(sums), y = load(sums + kLanes);
      if (const float* bias = a.weight.bias)
        x += load(bias + panel * kPanel), y += load(bias + panel * kPanel + kLanes);
      if (gated) {
        write(row, panel * kLanes, activate(a.weight.activation, x, y));
      } else {
        write(row, panel * kPanel, x);
        write(row, panel * kPanel + kLanes, y);
      }
    }
  }

  // Rows [first_row, end_row) with `count` panels.
  void multiply_block(int first_row, int end_row, int first, int count) const {
    alignas(64) float sums[kTileRows][kTilePanels * kPanel];
    const size_t stride = size_t(words) * kPanel;
    Product p{nullptr, row_stride,          a.weight.panels + first * stride, stride, words,
              sums[0], kTilePanels * kPanel};
    // Between them, the tiles fetch the next task's panels, each its own part of every one.
    const int tiles = ceil_div(end_row - first_row, kTileRows);
    const int part = ceil_div(kStepWords * kPanel, tiles);
    ptrdiff_t distance = tiles == 1 ? kStreamAheadWords : kTilePanels * stride;
    for_each_tile(first_row, end_row, [&]<int R>(int row) {
      p.rows = prepared + row * row_stride;
      for (int r = 0; r < R; ++r) fetch_outputs(row + r, first);
      for (int panel = 0; panel < count; panel += tile_panels(R)) {
        FetchAhead fetch{distance, part - kStepWords * kPanel};
        multiply<F, R>(p, fetch, std::min(count, panel + tile_panels(R)), panel);
      }
      for (int r = 0; r < R; ++r) finish(row + r, first, count, sums[r]);
      distance += part * words / kStepWords;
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
      multiply_block(row, std::min(rows, row + height), panel, std::min(panels - panel, kTilePanels));
    });
  }
};

inline void linear(Threads& threads, const LinearArgs& a) {
  a.weight.encoding == Encoding::kBfloat16 ? Linear<Format<true>>{a}.run(threads)
                                           : Linear<Format<false>>{a}.run(threads);
}

}  // namespace radixserve::ISA
