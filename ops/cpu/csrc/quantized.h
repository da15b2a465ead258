// The GEMM for one strip of an MXFP4 or FP8 weight. encodings.h pictures the strip and its blocks.
//
//     up to kFusedRows rows:   block --decode--> registers ----multiply-add----> totals
//     more rows:               block --decode--> a band in L1 --micro-kernel---> totals
//
// On both paths an output is one chain of multiply-adds within each block, and the blocks' sums are added in
// ascending order. A row's bits therefore do not depend on the path, nor on the batch size.
#pragma once

#include "encodings.h"

namespace radixserve::ISA {

template <class E>
struct QuantizedGemm {
  // totals[row][column] = rows @ strip. Rows are in the form of Format<true>.
  static void run(const uint32_t* rows, size_t row_stride, int count, const uint32_t* strip, int inputs,
                  float* totals) {
    std::fill_n(totals, count * kStrip, 0.f);
    for (int first = 0; first < inputs; first += kBlockInputs, strip += kBlockWords) {
      const int groups = ceil_div(std::min(kBlockInputs, inputs - first), kGroupInputs);
      const QuantizedGemm block{rows + Decoded::row_words(first), row_stride, strip, groups, totals};
      if (count > kFusedRows) block.multiply_decoded(count);
      unrolled<kFusedRows>([&](auto i) {
        if (count == i + 1) block.template multiply_fused<i + 1>();
      });
    }
  }

  const uint32_t* rows;
  size_t row_stride;
  const uint32_t* block;
  int groups;
  float* totals;

 private:
  // Without bfloat16 instructions, a block is widened to float32 once as it is decoded, and not by every
  // tile.
  using Decoded = Format<kDotBf16>;
  static constexpr int kParts = Decoded::row_words(2);
  // Decoding takes a third of the registers.
  static constexpr int kFusedSums = kAccumulators * 2 / 3, kFusedRows = 4;
  static constexpr size_t kBlockWords = strip_words<E>(kBlockInputs);
  // The prefetch distance of decoding, in words.
  static constexpr size_t kDecodeAhead = 1024;

  // Decodes P panels of the block word by word, and calls use(word, panel, left vector, right vector).
  template <int P, class Use>
  INLINE void decode(int first_panel, const Use& use) const {
    constexpr int kGroupWords = kGroupInputs / 2;
    const uint32_t* unit = block + kStrip + first_panel * kLanes;
    prefetch<P * kPanel>(block + first_panel * kPanel + kDecodeAhead);
    size_t word = 0;
    for (int group = 0; group < groups; ++group) {
      Words scales[2 * P];
      unrolled<2 * P>([&](auto c) ALWAYS_INLINE {
        scales[c] = E::group_scale(load<Words>(block + first_panel * kPanel + c * kLanes), group);
      });
      ROLLED for (const size_t end = word + kGroupWords; word != end; word += E::kUnitWords) {
        prefetch<P * kLanes>(unit + kDecodeAhead);
        unrolled<P * E::kUnitWords>([&](auto i) ALWAYS_INLINE {
          constexpr int panel = i / E::kUnitWords, within = i % E::kUnitWords;
          Words left, right;
          E::decode(load<Bytes>(unit + panel * kLanes), within, scales + 2 * panel, left, right);
          unrolled<kParts>([&](auto part) ALWAYS_INLINE {
            const auto widen = [&](Words v) ALWAYS_INLINE {
              return kParts == 1 ? (Vec)v : part ? second_of_pairs(v) : first_of_pairs(v);
            };
            use((word + within) * kParts + part, Constant<panel>{}, widen(left), widen(right));
          });
        });
        unit += kStripPanels * kLanes;
      }
    }
  }

  INLINE void add_to_total(int row, int column, Vec sum) const {
    float* total = totals + row * kStrip + column;
    store(total, fma(sum, E::block_scale(block + column), load(total)));
  }

  template <int R>
  __attribute__((noinline)) void multiply_fused() const {
    constexpr int P = tile_panels(R, kFusedSums, kStripPanels), C = 2 * P;
    ROLLED for (int first = 0; first < kStripPanels; first += P) {
      Vec sums[R * C] = {};
      decode<P>(first, [&](size_t word, auto panel, Vec left, Vec right) ALWAYS_INLINE {
        unrolled<R>([&](auto r) ALWAYS_INLINE {
          accumulate<kDotBf16>(rows + r * row_stride + word, left, right, sums[r * C + 2 * panel],
                               sums[r * C + 2 * panel + 1]);
        });
      });
      unrolled<R * C>([&](auto i)
                          ALWAYS_INLINE { add_to_total(i / C, first * kPanel + i % C * kLanes, sums[i]); });
    }
  }

  // Decodes only one tile's panels at a time, so that they stay in the L1 cache.
  __attribute__((noinline)) void multiply_decoded(int count) const {
    constexpr int P = tile_panels(kTileRows);
    alignas(64) uint32_t band[Decoded::words(kBlockInputs)][kBand];
    alignas(64) float sums[kTileRows][P * kPanel];
    Gemm p{nullptr, row_stride, band[0], 0, Decoded::words(groups * kGroupInputs), sums[0], P * kPanel};
    // The tiles prefetch the next block between them.
    const int steps = ceil_div(count, kTileRows) * kStripPanels / P * p.words / kStepWords;
    RangePrefetcher prefetcher{block + kBlockWords, block + 2 * kBlockWords, ceil_div(kBlockWords, steps)};
    ROLLED for (int first = 0; first < kStripPanels; first += P) {
      decode<P>(first, [&](size_t word, int panel, Vec left, Vec right) ALWAYS_INLINE {
        store(band[word] + panel * kPanel, left);
        store(band[word] + panel * kPanel + kLanes, right);
      });
      for_each_tile(0, count, [&]<int R>(int row) {
        p.rows = rows + row * row_stride;
        Decoded::template micro_kernel<R, P>(p, 0, prefetcher);
        ROLLED for (int r = 0; r < R; ++r) {
          for (int c = 0; c < P * kPanel; c += kLanes)
            add_to_total(row + r, first * kPanel + c, load(sums[r] + c));
        }
      });
    }
  }
};

}  // namespace radixserve::ISA
