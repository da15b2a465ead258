// out = residual + gate(norm(x) @ weight + bias), each part but the product optional.
#pragma once

#include <span>

#include "activation.h"
#include "int8.h"
#include "norm.h"
#include "quantized.h"

namespace radixserve::ISA {

// A block of rows stays in the second-level cache while the weights pass by.
constexpr int kBlockRows = 32 * kTileRows;
// So do two stretches of a band, of this many words at most: one in use, and one being fetched.
constexpr int kStretchWords = 384;
// So few tiles still wait for memory. Short stretches keep their fetching just ahead of them.
constexpr int kFewTiles = 3, kShortStretchWords = 48;
// What an idle thread fetches of the next weights, which must not push the rows out.
constexpr size_t kExpectedWords = 65'536;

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

constexpr int panels_of(const Matrix& weight) {
  return ceil_div(weight.outputs, weight.activation == Activation::kNone ? kPanel : kLanes);
}

// Each thread gets an equal run of all blocks' panels, in tasks that do not cross a multiple of `span`.
struct Division {
  struct Task {
    int block, first, count;
  };
  int blocks, panels, shares;
  int unit, span;  // a run starts at a multiple of `unit`

  int padded() const { return round_up(panels, span); }
  int start(int share) const { return int64_t(blocks) * padded() / unit * share / shares * unit; }
  int tasks_a_share() const { return ceil_div(blocks * padded() / span, shares) + 1; }

  // Past the end of a share, it has no panels.
  Task task(int share, int index) const {
    const int from = start(share), at = index ? (from / span + index) * span : from;
    const int end = std::min(start(share + 1), (at / span + 1) * span), first = at % padded();
    return {at / padded(), first, std::min(end - at, panels - first)};
  }
};

template <class F>
struct Linear {
  const Matrix weight;
  const int rows;
  const float* const residual;
  float* const out;
  const int inputs = weight.inputs, outputs = weight.outputs, panels = panels_of(weight);
  const int words = round_up(F::words(inputs), kStepWords);
  const bool gated = weight.activation != Activation::kNone;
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

  // Sums of `count` panels, from `first` on, become a row's outputs.
  INLINE void finish(int expert, int row, int first, int count, const float* sums) const {
    for (int panel = first; panel < first + count; ++panel, sums += kPanel) {
      Vec x = load(sums), y = load(sums + kLanes);
      const size_t at = (size_t(expert) * round_up(panels, 2) + panel) * kPanel;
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

  INLINE void fetch_outputs(int row, int panel) const {
    const size_t at = size_t(row) * outputs + panel * (gated ? kLanes : kPanel);
    prefetch<kPanel>(out + at);
    if (!gated) prefetch<kPanel>(out + at + kPanel);
    if (residual) prefetch<kBand>(residual + at);
  }

  const uint32_t* band(int expert, int panel) const {
    return weight.data + (size_t(expert) * ceil_div(panels, 2) + panel / 2) * words * kBand;
  }

  // A block of rows with `count` panels of one band. This thread reads the weights at `then` next.
  __attribute__((noinline)) void multiply_dense(const RowBlock& block, int first, int count,
                                                const uint32_t* then) const {
    const int tiles = ceil_div(block.end - block.first, kTileRows);
    const int longest = tiles == 1 ? words : tiles <= kFewTiles ? kShortStretchWords : kStretchWords;
    const int stretch = round_up(ceil_div(words, ceil_div(words, longest)), kLineWords);
    float* const sums = scratch<float, RowBlock>(kBlockRows * kStrip);
    const uint32_t* const start = band(block.expert, first);
    Errands::Cursor& errands = Errands::mine().cursor;
    for (int word = 0; word < words; word += stretch) {
      const int depth = std::min(stretch, words - word);
      const bool last = word + depth == words;
      Product p{nullptr, row_stride, start + word * kBand, 0, depth, nullptr, kBand, word > 0};
      // A lone tile waits for memory, and fetches just ahead of itself. Several fetch the next stretch.
      const uint32_t *const end = p.bands + depth * kBand, *const next = last && then ? then : end;
      const int ahead = last && !then ? 0 : stretch * kBand;
      FetchRange fetch{next, next + ahead, ceil_div(kStepWords * kBand, tiles)};
      if (tiles == 1) fetch.next = p.bands + kAheadWords, fetch.end = end + (then == end ? kAheadWords : 0);
      for_each_tile(block.first, block.end, [&]<int R>(int row) {
        p.rows = prepared + row * row_stride + F::row_words(word * F::kPerWord);
        p.sums = sums + (stretch < words ? (row - block.first) * kBand : 0);
        for (int r = 0; r < R && last; ++r) fetch_outputs(row + r, first);
        if (R >= kTileRows - 1 && tiles > kFewTiles && errands.next != errands.end) {
          FetchWithErrands both{fetch, errands};
          multiply<F, R>(p, both, first % 2 + count, first % 2);
          fetch = both.weights, errands = both.errands;
        } else {
          multiply<F, R>(p, fetch, first % 2 + count, first % 2);
        }
        if (last) finish_tile(block.expert, row, R, first, count, p.sums + first % 2 * kPanel, kBand);
      });
    }
  }

  __attribute__((noinline)) void finish_tile(int expert, int row, int height, int first, int count,
                                             const float* sums, int stride) const {
    const Linear self = *this;  // which no store can change
    for (int r = 0; r < height; ++r) self.finish(expert, row + r, first, count, sums + r * stride);
  }

  template <class E>
  void multiply_quantized(const RowBlock& block, int first, int count) const {
    float* sums = scratch<float, RowBlock>(kBlockRows * kStrip);
    const size_t strip = size_t(block.expert) * ceil_div(panels, kStripPanels) + first / kStripPanels;
    QuantizedProduct<E>::run(prepared + block.first * row_stride, row_stride, block.end - block.first,
                             weight.data + strip * strip_words<E>(inputs), inputs, sums);
    finish_tile(block.expert, block.first, block.end - block.first, first, count, sums, kStrip);
  }

  // Where a share starts in other weights, if they are in this format and have as many blocks of rows.
  const uint32_t* start_in(const Matrix& other, int blocks, int shares, int share) const {
    if (!other.data || other.encoding != weight.encoding) return nullptr;
    const int panel = Division{blocks, panels_of(other), shares, 1, 2}.task(share, 0).first;
    return other.data + size_t(panel / 2) * round_up(F::words(other.inputs), kStepWords) * kBand;
  }

  void multiply_blocks(Threads& threads, const std::vector<RowBlock>& blocks, const Matrix& next = {}) const {
    const bool decoded = weight.encoding == Encoding::kMxfp4 || weight.encoding == Encoding::kFp8;
    const int count = blocks.size(), shares = threads.count();
    const Division division{count, panels, shares, decoded ? kStripPanels : 1, decoded ? kStripPanels : 2};
    const int each = division.tasks_a_share();
    threads.for_each(shares * each, [&](int number) {
      const int share = number / each;
      const Division::Task task = division.task(share, number % each);
      if (task.count <= 0) return;
      const RowBlock& block = blocks[task.block];
      if constexpr (F::kPerWord == 2) {
        if (weight.encoding == Encoding::kMxfp4)
          return multiply_quantized<Mxfp4>(block, task.first, task.count);
        if (weight.encoding == Encoding::kFp8) return multiply_quantized<Fp8>(block, task.first, task.count);
      }
      const Division::Task after = division.task(share, number % each + 1);
      const uint32_t* then = after.count > 0 ? band(blocks[after.block].expert, after.first)
                                             : start_in(next, count, shares, share);
      multiply_dense(block, task.first, task.count, then);
      if (after.count <= 0 && then) Threads::expect(then, then + kExpectedWords);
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
    product.multiply_blocks(threads, blocks, *a.next);
  });
}

}  // namespace radixserve::ISA
