// A gated delta net, from its convolution to its gated norm.
//
// Prefill and decoding run the same recurrence, a token at a time, so chunking changes no bit and a
// state can be saved after any token. A state's columns are independent of each other. It is stored in
// bands of them, [value heads, bands, key_dim, columns], and then come the convolution's last inputs.
#pragma once

#include "activation.h"
#include "fetch.h"
#include "norm.h"

namespace radixserve::ISA {

// A band stays in the first-level cache over a run of tokens. Each of its vectors takes three registers.
constexpr int kBandVectors = kAccumulators / 6;
// Enough tokens to hide loading a band, few enough that their inputs stay in the second-level cache.
constexpr int kRunTokens = 64;

// One key head and its value heads, for a run of one sequence's tokens.
class DeltaRun {
 public:
  DeltaRun(const DeltaNetArgs& args, int head, int first, int count)
      : a(args), head_(head), first_(first), count_(count) {}

  __attribute__((noinline)) void run() const {
    const int keys = h.keys * h.key_dim;
    convolve(head_ * h.key_dim, h.key_dim, 0);
    convolve(keys + head_ * h.key_dim, h.key_dim, h.key_dim);
    convolve(2 * keys + head_ * group_ * h.value_dim, group_ * h.value_dim, 2 * h.key_dim);
    for (int t = 0; t < count_; ++t) {
      normalise(mixed(t), 1 / std::sqrt(float(h.key_dim)));
      normalise(mixed(t) + h.key_dim, 1);
    }
    for (int within = 0; within < group_; ++within) run_value_head(within);
  }

 private:
  struct Gates {
    float decay, strength;
  };

  // A token's query, its key, and its values, which give way to its results.
  float* mixed(int t) const { return mixed_ + t * mixed_stride_; }
  const float* input(int t) const {
    return a.qkvz + size_t(first_ + t) * (h.channels() + h.values * h.value_dim);
  }
  float* state(int index) const { return a.store + index * h.state_size(); }
  int save(int t) const { return (*a.saves)[first_ + t]; }

  // Channels [first, first + width) go to column `to` of the mixed rows.
  void convolve(int first, int width, int to) const {
    const int kept = h.taps - 1;
    const size_t channels = h.channels(), recent = h.matrices_size() + first;
    const float** rows = scratch<const float*, DeltaRun>(kept + count_);
    for (int i = 0; i < kept; ++i) {
      rows[i] = own_ + recent + i * channels;
      if (fresh_) std::fill_n(own_ + recent + i * channels, width, 0.f);
    }
    for (int t = 0; t < count_; ++t) rows[kept + t] = input(t) + first;
    const auto keep = [&](float* target, int t) {
      for (int i = 0; i < kept; ++i) std::copy_n(rows[t + 1 + i], width, target + recent + i * channels);
    };
    for (int t = 0; t < count_; ++t) {
      const float* ahead = rows[kept + std::min(t + kTokensAhead, count_ - 1)];
      for (int i = 0; i < width; i += kLanes) {
        prefetch<kLineWords>(ahead + i);
        Vec sum{};
        for (int tap = 0; tap < h.taps; ++tap) {
          const Vec weight = load_first(a.convolution + tap * channels + first + i, width - i);
          sum = fma(load_first(rows[t + tap] + i, width - i), weight, sum);
        }
        store_first(mixed(t) + to + i, silu(sum), width - i);
      }
      if (save(t) >= 0) keep(state(save(t)), t);
    }
    keep(own_, count_ - 1);
  }

  void normalise(float* x, float length) const {
    constexpr float kEps = 1e-6f;
    const int width = h.key_dim;
    const float scale = length / std::sqrt(sum_of_squares(x, width) + kEps);
    for (int i = 0; i < width; i += kLanes)
      store_first(x + i, load_first(x + i, width - i) * scale, width - i);
  }

  void run_value_head(int within) const {
    const int head = head_ * group_ + within, values = 2 * h.key_dim + within * h.value_dim;
    Gates gates[kRunTokens];
    for (int t = 0; t < count_; ++t) {
      const float* ba = a.ba + size_t(first_ + t) * 2 * h.values + head;
      const float x = ba[h.values] + a.bias[head];
      const float softplus = std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x)));
      gates[t] = {std::exp(a.rate[head] * softplus), sigmoid(ba[0])};
    }

    constexpr int kWide = kBandVectors * kLanes;
    for (int column = 0, width; column < h.value_dim; column += width) {
      const size_t band = size_t(head * h.value_dim + column) * h.key_dim;
      width = h.value_dim - column >= kWide ? kWide : std::min(kLanes, h.value_dim - column);
      if (fresh_) std::fill_n(own_ + band, h.key_dim * width, 0.f);
      if (width == kWide) {
        advance<kBandVectors>(band, Constant<kWide>{}, values + column, gates);
      } else {
        advance<1>(band, width, values + column, gates);
      }
    }

    for (int t = 0; t < count_; ++t) {
      const NormedRow result(mixed(t) + values, h.value_dim, a.norm);
      const float* z = input(t) + h.channels() + head * h.value_dim;
      const float* ahead = input(std::min(t + kTokensAhead, count_ - 1)) + h.channels() + head * h.value_dim;
      float* out = a.out + (size_t(first_ + t) * h.values + head) * h.value_dim;
      for (int i = 0; i < h.value_dim; i += kLanes) {
        prefetch<kLineWords>(ahead + i);
        store_first(out + i, result.at(i) * silu(load_first(z + i, h.value_dim - i)), h.value_dim - i);
      }
    }
  }

  // A token takes one pass over the band: decay, update, the product with its query, and the product
  // with the next token's key. Only a run's first key needs a pass of its own, with the same sums.
  template <int C, class Width>
  __attribute__((noinline)) void advance(size_t offset, Width width, int values, const Gates* gates) const {
    float* const band = own_ + offset;
    const int depth = h.key_dim, size = depth * width;
    Vec recalled[C] = {};
    const float* first_key = mixed(0) + depth;
    for (int i = 0; i < depth; ++i) {
      prefetch<C * kLanes>(band + i * width + kAheadFloats);
      unrolled<C>([&](auto c) ALWAYS_INLINE {
        recalled[c] = fma(splat(first_key[i]), load_first(band + i * width + c * kLanes, width), recalled[c]);
      });
    }
    for (int t = 0; t < count_; ++t) {
      const float *query = mixed(t), *key = query + depth,
                  *next_key = mixed(std::min(t + 1, count_ - 1)) + depth;
      float* const value = mixed(t) + values;
      const Vec decay = splat(gates[t].decay);
      Vec change[C], result[C] = {};
      unrolled<C>([&](auto c) ALWAYS_INLINE {
        change[c] = (load_first(value + c * kLanes, width) - decay * recalled[c]) * gates[t].strength;
        recalled[c] = Vec{};
      });
      // The last token fetches the next band.
      const int ahead = t + 1 == count_ ? size : 0;
      for (int i = 0; i < depth; ++i) {
        float* row = band + i * width;
        if (ahead) prefetch<C * kLanes>(row + ahead);
        const Vec q = splat(query[i]), k = splat(key[i]), next = splat(next_key[i]);
        unrolled<C>([&](auto c) ALWAYS_INLINE {
          const Vec v = fma(k, change[c], load_first(row + c * kLanes, width) * decay);
          store_first(row + c * kLanes, v, width);
          result[c] = fma(q, v, result[c]);
          recalled[c] = fma(next, v, recalled[c]);
        });
      }
      unrolled<C>([&](auto c) ALWAYS_INLINE { store_first(value + c * kLanes, result[c], width); });
      if (save(t) >= 0) std::copy_n(band, size, state(save(t)) + offset);
    }
  }

  static constexpr int kAheadFloats = 512;

  const DeltaNetArgs& a;
  const DeltaHeads h = a.heads;
  const int head_, first_, count_, group_ = h.values / h.keys;
  const bool fresh_ = (*a.positions)[first_] == 0;
  float* const own_ = state((*a.own)[(*a.sequences)[first_]]);
  // The extra cache line keeps rows in different cache sets.
  const size_t mixed_stride_ = round_up(2 * h.key_dim + group_ * h.value_dim, kLineWords) + kLineWords;
  float* const mixed_ = scratch<float, DeltaRun>(count_ * mixed_stride_);
};

inline void delta_net(Threads& threads, const DeltaNetArgs& a) {
  const Input& sequences = *a.sequences;
  std::vector<int> bounds{0};
  for (int t = 1; t <= sequences.size; ++t) {
    if (t == sequences.size || sequences[t] != sequences[t - 1]) bounds.push_back(t);
  }
  // Head by head, so that each thread's share has long and short sequences alike.
  const int count = bounds.size() - 1;
  threads.for_each(count * a.heads.keys, [&](int task) {
    // What a state has nearly forgotten passes through the denormal numbers, which are slow.
    const FlushDenormals flush;
    for (int first = bounds[task % count], end = bounds[task % count + 1]; first < end; first += kRunTokens) {
      DeltaRun(a, task / count, first, std::min(kRunTokens, end - first)).run();
    }
  });
}

}  // namespace radixserve::ISA
