// out = residual + gate(norm(x) @ weight + bias), each part but the product optional.
#pragma once

#include <span>

#include "activation.h"
#include "int8.h"
#include "norm.h"
#include "quantized.h"

namespace radixserve::ISA {

// A block of rows stays in the second-level cache while the weights pass by.
constexpr int kBlockRows = 16 * kTileRows;
// With a single tile of rows the product waits for memory, and fetches this far down each panel.
constexpr size_t kStreamAheadWords = 256;

// Rows [first, end), which go with one expert's weights. A plain layer has only expert 0.
struct RowBlock {
  int expert, first, end;
};

inline void cut_into_blocks(int expert, int first, int count, std::vector<RowBlock>& blocks) {
  if (count == 0) return;
  const int height = round_up(ceil_div(count, ceil_div(count, kBlockRows)), kTileRows);
  for (int row = 0; row < count; row += height) {
    blocks.push_back({expert, first + row, first + std::min(count, row + height)});
  }
}

template <class F>
struct Linear {
  const Matrix& weight;
  const int rows;
  const float* const residual;
  float* const out;
  const int inputs = weight.inputs, outputs = weight.outputs;
  const int words = round_up(F::words(inputs), kStepWords);
  const bool gated = weight.activation != Activation::kNone;
  const int panels = ceil_div(outputs, gated ? kLanes : kPanel), strips = ceil_div(panels, kTilePanels);
  // The extra cache line keeps a tile's rows in different cache sets.
  const size_t row_stride = F::row_words(round_up(inputs, kGroupInputs)) + kLineWords;
  uint32_t* const prepared = scratch<uint32_t, Linear>(rows * row_stride);

  void prepare(int row, const NormedRow& x, float scale = 1) const {
    F::prepare(prepared + row * row_stride, [&](int i) ALWAYS_INLINE { return x.at(i) * scale; }, inputs);
  }

  void prepare_all(Threads& threads, const float* x, const Norm& norm) const {
    threads.for_each(ceil_div(rows, kTileRows), [&](int tile) {
      const int end = std::min(rows, (tile + 1) * kTileRows);
      for (int row = tile * kTileRows; row < end; ++row)
        prepare(row, NormedRow(x + size_t(row) * inputs, inputs, norm));
    });
  }

  INLINE void write(int row, int column, Vec v) const {
    const size_t at = size_t(row) * outputs + column;
    if (residual) v += load_first(residual + at, outputs - column);
    store_first(out + at, v, outputs - column);
  }

  INLINE void fetch_outputs(int row, int panel) const {
    const size_t at = size_t(row) * outputs + panel * (gated ? kLanes : kPanel);
    prefetch<kStrip / 2>(out + at);
    if (!gated) prefetch<kStrip / 2>(out + at + kStrip / 2);
    if (residual) prefetch<kStrip>(residual + at);
  }

  void finish(int expert, int row, int first, int count, const float* sums) const {
    for (int panel = first; panel < first + count; ++panel, sums += kPanel) {
      Vec x = load(sums), y = load(sums + kLanes);
      const size_t at = (size_t(expert) * panels + panel) * kPanel;
      if (F::kPerWord == 4) x *= load(weight.scales + at), y *= load(weight.scales + at + kLanes);
      if (weight.bias) x += load(weight.bias + at), y += load(weight.bias + at + kLanes);
      if (gated) {
        write(row, panel * kLanes, activate(weight.activation, x, y));
      } else {
        write(row, panel * kPanel, x);
        write(row, panel * kPanel + kLanes, y);
      }
    }
  }

  // A block of rows with `count` panels.
  void multiply_dense(const RowBlock& block, int first, int count) const {
    alignas(64) float sums[kTileRows][kStrip];
    const size_t stride = size_t(words) * kPanel;
    const uint32_t* strip = weight.panels + (size_t(block.expert) * panels + first) * stride;
    Product p{nullptr, row_stride, strip, stride, words, sums[0], kStrip};
    // Between them, the tiles fetch the next task's panels, each its own part of every one.
    const int tiles = ceil_div(block.end - block.first, kTileRows);
    const int part = ceil_div(kStepWords * kPanel, tiles);
    ptrdiff_t distance = tiles == 1 ? kStreamAheadWords : kTilePanels * stride;
    for_each_tile(block.first, block.end, [&]<int R>(int row) {
      p.rows = prepared + row * row_stride;
      for (int r = 0; r < R; ++r) fetch_outputs(row + r, first);
      for (int panel = 0; panel < count; panel += tile_panels(R)) {
        FetchAhead fetch{distance, part - kStepWords * kPanel};
        multiply<F, R>(p, fetch, std::min(count, panel + tile_panels(R)), panel);
      }
      for (int r = 0; r < R; ++r) finish(block.expert, row + r, first, count, sums[r]);
      distance += part * words / kStepWords;
    });
  }

  template <class E>
  void multiply_quantized(const RowBlock& block, int first, int count) const {
    float* sums = scratch<float, RowBlock>(kBlockRows * kStrip);
    const size_t strip = size_t(block.expert) * strips + first / kTilePanels;
    QuantizedProduct<E>::run(prepared + block.first * row_stride, row_stride, block.end - block.first,
                             weight.panels + strip * strip_words<E>(inputs), inputs, sums);
    for (int row = block.first; row < block.end; ++row, sums += kStrip)
      finish(block.expert, row, first, count, sums);
  }

  void multiply_blocks(Threads& threads, const std::vector<RowBlock>& blocks) const {
    threads.for_each(blocks.size() * strips, [&](int task) {
      const RowBlock& block = blocks[task / strips];
      const int first = task % strips * kTilePanels, count = std::min(panels - first, kTilePanels);
      if constexpr (F::kPerWord == 2) {
        if (weight.encoding == Encoding::kMxfp4) return multiply_quantized<Mxfp4>(block, first, count);
        if (weight.encoding == Encoding::kFp8) return multiply_quantized<Fp8>(block, first, count);
      }
      multiply_dense(block, first, count);
    });
  }
};

// Calls use(linear). MXFP4 and FP8 decode to bfloat16, so their rows are prepared as for that.
template <bool kVnni, class Use>
void with_linear(const Matrix& weight, int rows, const float* residual, float* out, const Use& use) {
  if (weight.encoding == Encoding::kFloat32) return use(Linear<Format<false>>{weight, rows, residual, out});
  if (weight.encoding == Encoding::kInt8) return use(Linear<Int8<kVnni>>{weight, rows, residual, out});
  use(Linear<Format<true>>{weight, rows, residual, out});
}

template <bool kVnni>
void linear(Threads& threads, const LinearArgs& a) {
  std::vector<RowBlock> blocks;
  cut_into_blocks(0, 0, a.rows->size, blocks);
  with_linear<kVnni>(a.weight, a.rows->size, a.residual, a.out, [&](const auto& product) {
    product.prepare_all(threads, a.x, a.norm);
    product.multiply_blocks(threads, blocks);
  });
}

}  // namespace radixserve::ISA
