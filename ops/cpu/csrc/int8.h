// The product in 8 bits. Weights have a scale for each column, and are stored with 128 added. Rows are
// rounded as they are prepared, with a scale for each group of inputs, so that an outlier spoils few others.
//
// A group's sum is exact, and groups are added in ascending order, so no bit depends on the tile or on VNNI.
#pragma once

#include "tile.h"

namespace radixserve::ISA {

template <bool kVnni>
struct Int8 {
  static constexpr int kPerWord = 4;
  // A span is four vectors of inputs. Its word j holds lane j of each, so that packing needs no shuffle.
  static constexpr int kSpan = kPerWord * kLanes;
  static constexpr int kGroupWords = std::min(kLanes, 8);
  // Without VNNI, a row's word is two: its even bytes in 16 bits each, and its odd ones.
  static constexpr int kParts = kVnni ? 1 : 2;
  // A row's span ends with a vector in which each group has its scale, then what cancels the weights' 128.
  static constexpr int kSpanWords = (kParts + 1) * kLanes;

  static constexpr int words(int values) { return round_up(values, kSpan) / kPerWord; }
  static constexpr int row_words(int values) { return ceil_div(values, kSpan) * kSpanWords; }

  template <class Row>
  static INLINE void prepare(uint32_t* to, const Row& row, int inputs) {
    constexpr float kRounder = 0x1.8p23f;  // leaves round(x) in a sum's low bits
    for (int at = 0; at < inputs; at += kSpan, to += kSpanWords) {
      // Magnitudes are compared by their bits, in which NaN is largest, so that it reaches the products.
      const auto larger = [](Vec a, Vec b) { return (Vec)((Words)a > (Words)b ? (Words)a : (Words)b); };
      Vec x[kPerWord], peak = splat(1e-30f);
      UNROLL for (int i = 0; i < kPerWord; ++i) {
        x[i] = row(at + i * kLanes);
        peak = larger(peak, (Vec)((Words)x[i] & 0x7fffffff));
      }
      peak = across<kGroupWords / 2>(peak, larger);
      const Vec factor = 127 / peak;
      Words q[kPerWord], sum{};
      UNROLL for (int i = 0; i < kPerWord; ++i) {
        sum += q[i] = (Words)fma(x[i], factor, splat(kRounder)) - (Words)splat(kRounder);
      }
      sum = (Words)across<kGroupWords / 2>((Vec)sum, [](Vec a, Vec b) { return (Vec)((Words)a + (Words)b); });
      if constexpr (kVnni) {
        store(to, (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | q[3] << 24);
      } else {
        store(to, join_firsts(q[0], q[2]));
        store(to + kLanes, join_firsts(q[1], q[3]));
      }
      store(to + kParts * kLanes, lane_numbers() % 2 == 0 ? (Words)(peak * (1.f / 127)) : -sum << 7);
    }
  }

  // As Format::tile. A group's sums take the registers, so the totals stay in memory.
  template <int R, int P, class Fetch>
  __attribute__((noinline)) static void tile(const Product& p, int first, Fetch& progress) {
    constexpr int C = 2 * P, kHeld = kLanes == 8 ? 1 : P;
    float* const totals = p.sums + first * kPanel;
    const size_t stride = p.sum_stride;
    const auto total = [&](int i) ALWAYS_INLINE { return totals + i / C * stride + i % C * kLanes; };
    if (!p.continues) unrolled<R * C>([&](auto i) ALWAYS_INLINE { store(total(i), Vec{}); });
    const uint32_t *rows[R], *band = p.bands + column_at(first * kPanel, p.band_stride);
    unrolled<R>([&](auto r) ALWAYS_INLINE { rows[r] = p.rows + r * p.row_stride; });

    Fetch fetch = progress;
    for (int done = kGroupWords, words = p.words; done <= words; done += kGroupWords) {
      for (int step = 0; step < kGroupWords / kStepWords; ++step) fetch.step();
      Words sums[R * C];
      unrolled<R * C>([&](auto i) ALWAYS_INLINE { sums[i] = rows[i / C][kParts * kLanes + 1] + Words{}; });
      unrolled<kGroupWords * kParts * P / kHeld>([&](auto i) ALWAYS_INLINE {
        constexpr int group = i % (P / kHeld), part = i / (P / kHeld) % kParts,
                      word = i / (P / kHeld) / kParts;
        Words columns[2 * kHeld];
        unrolled<2 * kHeld>([&](auto c) ALWAYS_INLINE {
          const Words v = load<Words>(afresh(band) + word * kBand + group * kPanel + c * kLanes);
          columns[c] = kVnni ? v : part ? odd_bytes(v) : even_bytes(v);
        });
        unrolled<R>([&](auto r) ALWAYS_INLINE {
          const Words x = afresh(rows[r])[part * kLanes + word] + Words{};
          unrolled<2 * kHeld>([&](auto c) ALWAYS_INLINE {
            accumulate_integers<kVnni>(x, columns[c], sums[r * C + 2 * group + c]);
          });
        });
      });
      unrolled<R>([&](auto r) ALWAYS_INLINE {
        const Vec scale = splat(load<float>(rows[r] + kParts * kLanes));
        unrolled<C>([&](auto c) ALWAYS_INLINE {
          constexpr int i = r * C + c;
          store(total(i), fma(__builtin_convertvector((Ints)sums[i], Vec), scale, load(total(i))));
        });
        rows[r] += done % kLanes ? kGroupWords : kGroupWords + kSpanWords - kLanes;
      });
      band += kGroupWords * kBand;
    }
    progress = fetch;
  }
};

}  // namespace radixserve::ISA
