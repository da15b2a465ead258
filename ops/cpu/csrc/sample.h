// From logits to tokens and log-probabilities. One thread takes a whole row, in one fixed order.
#pragma once

#include <bit>

#include "vector.h"

namespace radixserve::ISA {

// NaN if any logit is. On x86, `max` and `exp2` drop a NaN, and the row would pass for a sound one.
inline float highest(const float* logits, int vocab) {
  Vec peak = splat(-INFINITY);
  Ints spoiled{};
  for (int i = 0; i < vocab; i += kLanes) {
    const Vec v = load_first(logits + i, vocab - i, -INFINITY);
    peak = max(peak, v), spoiled |= v != v;
  }
  return max_across(spoiled ? splat(1) : Vec{})[0] ? NAN : max_across(peak)[0];
}

// Each token's probability relative to the likeliest, padded with zeros to whole vectors.
class Odds {
 public:
  Odds(const float* logits, int vocab, float peak, float temperature)
      : vocab_(vocab), odds_(scratch<float, Odds>(round_up(vocab, kLanes))) {
    const float scale = kLog2E / temperature;
    for (int i = 0; i < vocab; i += kLanes) {
      store(odds_ + i, exp2((load_first(logits + i, vocab - i, -INFINITY) - peak) * scale));
    }
  }

  float mass(float floor) const {
    return sum([&](Vec v) { return v >= floor ? v : Vec{}; });
  }

  float count(float floor) const {
    return sum([&](Vec v) { return v >= floor ? splat(1) : Vec{}; });
  }

  // The token at which the running sum of the odds from `floor` up passes the draw.
  int pick(float floor, double draw) const {
    double left = draw * mass(floor);
    int token = 0;
    for (int i = 0; i < vocab_ && left >= 0; ++i) {
      if (odds_[i] >= floor && odds_[i] > 0) left -= odds_[token = i];
    }
    return token;
  }

 private:
  // Summing short stretches first keeps a long tail of tiny terms from being rounded away.
  template <class Term>
  float sum(const Term& term) const {
    constexpr int kStretch = 512;
    Vec total{};
    for (int start = 0; start < vocab_; start += kStretch) {
      Vec part{};
      for (int i = start; i < std::min(vocab_, start + kStretch); i += kLanes) part += term(load(odds_ + i));
      total += part;
    }
    return sum_across(total)[0];
  }

  int vocab_;
  float* odds_;
};

// The highest floor in [low, 1] that still keeps enough. Floats order like their bits, so this
// finds it exactly in 30 passes, where sorting the vocabulary would cost far more.
template <class Enough>
float highest_floor(float low, const Enough& enough) {
  int32_t good = std::bit_cast<int32_t>(low), bad = std::bit_cast<int32_t>(1.f) + 1;
  while (bad - good > 1) {
    const int32_t middle = good + (bad - good) / 2;
    (enough(std::bit_cast<float>(middle)) ? good : bad) = middle;
  }
  return std::bit_cast<float>(good);
}

inline int sample_row(const SampleArgs& a, int row) {
  const float* logits = a.logits + size_t(row) * a.vocab;
  const float peak = highest(logits, a.vocab);
  const float* const last = logits + a.vocab - 1;
  if (std::isnan(peak)) return std::find_if(logits, last, [](float x) { return std::isnan(x); }) - logits;
  if (a.temperature[row] == 0 || std::isinf(peak)) return std::find(logits, last, peak) - logits;

  const Odds odds(logits, a.vocab, peak, a.temperature[row]);
  float floor = 0;
  if (a.top_k[row] > 0) {
    floor = highest_floor(floor, [&](float f) { return odds.count(f) >= a.top_k[row]; });
  }
  if (a.top_p[row] < 1) {
    const float needed = a.top_p[row] * odds.mass(floor);
    floor = highest_floor(floor, [&](float f) { return odds.mass(f) >= needed; });
  }
  return odds.pick(std::max(floor, a.min_p[row]), a.draws[row]);
}

inline void sample(Threads& threads, const SampleArgs& a) {
  threads.for_each(a.rows, [&](int row) { a.out[row] = sample_row(a, row); });
}

inline void logprobs(Threads& threads, const LogprobsArgs& a) {
  threads.for_each(a.rows, [&](int row) {
    const float* logits = a.logits + size_t(row) * a.vocab;
    const float peak = highest(logits, a.vocab);
    const float log_total = std::log(Odds(logits, a.vocab, peak, 1).mass(0));
    const auto logprob = [&](int token) { return logits[token] - peak - log_total; };
    a.chosen[row] = logprob(a.tokens[row]);

    // An insertion sort that keeps `top` tokens; of equals, the lower id comes first.
    int32_t* ids = a.top_ids + size_t(row) * a.top;
    for (int token = 0; token < a.vocab && a.top > 0; ++token) {
      int at = std::min(token, a.top);
      for (; at > 0 && logits[token] > logits[ids[at - 1]]; --at) {
        if (at < a.top) ids[at] = ids[at - 1];
      }
      if (at < a.top) ids[at] = token;
    }
    for (int i = 0; i < a.top; ++i) a.top_values[size_t(row) * a.top + i] = logprob(ids[i]);
  });
}

}  // namespace radixserve::ISA
