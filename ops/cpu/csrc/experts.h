// A mixture of experts, from routing to the residual.
//
// A token has a row for each expert that it chose. Rows are sorted by expert, so that an expert's weights
// are read once for all of its rows, and a token's results are added in the order of its logits.
#pragma once

#include "linear.h"

namespace radixserve::ISA {

class Mixture {
 public:
  explicit Mixture(const ExpertsArgs& args) : a(args) {}

  template <bool kVnni>
  void run(Threads& threads) {
    threads.for_each(tokens_, [&](int token) { route(token); });
    sort_rows();
    float* const inner = scratch<float, Mixture>(size_t(rows_) * (a.gate_up.outputs + width_));
    float* const results = inner + size_t(rows_) * a.gate_up.outputs;
    with_linear<kVnni>(a.gate_up, rows_, nullptr, inner, [&](const auto& gate_up) {
      threads.for_each(tokens_, [&](int token) {
        const NormedRow x(a.x + size_t(token) * width_, width_, a.norm);
        for (const Choice& choice : choices(token))
          gate_up.prepare(choice.row, x, weighs_inputs_ ? choice.weight : 1);
      });
      gate_up.multiply_blocks(threads, blocks_);
    });
    with_linear<kVnni>(a.down, rows_, nullptr, results, [&](const auto& down) {
      down.prepare_all(threads, inner, {});
      down.multiply_blocks(threads, blocks_);
    });
    threads.for_each(tokens_, [&](int token) { add_up(token, results); });
  }

 private:
  struct Choice {
    int expert, row;
    float weight;
  };

  std::span<Choice> choices(int token) const { return {choices_ + token * a.chosen, size_t(a.chosen)}; }
  const float* logits(int token) const { return a.logits + size_t(token) * a.logit_columns; }

  // The first experts fill the list whatever their logits, so it is valid even if they are NaN.
  void route(int token) const {
    const float* logit = logits(token);
    const std::span<Choice> best = choices(token);
    for (int expert = 0; expert < a.count; ++expert) {
      int rank = std::min(expert, a.chosen);
      for (; rank > 0 && logit[expert] > best[rank - 1].weight; --rank) {
        if (rank < a.chosen) best[rank] = best[rank - 1];
      }
      if (rank < a.chosen) best[rank] = {expert, 0, logit[expert]};
    }
    if (weighs_inputs_) {
      for (Choice& choice : best) choice.weight = sigmoid(choice.weight);
      return;
    }
    const auto odds = [peak = best[0].weight](Vec x) { return exp2((x - peak) * kLog2E); };
    float total = 0;
    for (Choice& choice : best) total += choice.weight = odds(splat(choice.weight))[0];
    if (a.weighting == Weighting::kSoftmax) {
      Vec all{};
      for (int i = 0; i < a.count; i += kLanes) all += odds(load_first(logit + i, a.count - i, -INFINITY));
      total = sum_across(all)[0];
    }
    for (Choice& choice : best) choice.weight /= total;
  }

  void sort_rows() {
    std::vector<int> next(a.count);
    for (int i = 0; i < rows_; ++i) ++next[choices_[i].expert];
    for (int expert = 0, first = 0; expert < a.count; ++expert) {
      const int count = std::exchange(next[expert], first);
      cut_into_blocks(expert, first, count, blocks_);
      first += count;
    }
    for (int i = 0; i < rows_; ++i) choices_[i].row = next[choices_[i].expert]++;
  }

  void add_up(int token, const float* results) const {
    const size_t at = size_t(token) * width_;
    const float gate = a.logit_columns > a.count ? sigmoid(logits(token)[a.count]) : 1;
    for (int i = 0; i < width_; i += kLanes) {
      const int left = width_ - i;
      Vec sum{};
      for (const Choice& choice : choices(token)) {
        const Vec result = load_first(results + size_t(choice.row) * width_ + i, left);
        sum = fma(result, splat(weighs_inputs_ ? 1 : choice.weight), sum);
      }
      if (a.shared) sum = fma(load_first(a.shared + at + i, left), splat(gate), sum);
      if (a.residual) sum += load_first(a.residual + at + i, left);
      store_first(a.out + at + i, sum, left);
    }
  }

  const ExpertsArgs& a;
  const int tokens_ = a.rows->size, rows_ = tokens_ * a.chosen, width_ = a.down.outputs;
  const bool weighs_inputs_ = a.weighting == Weighting::kSigmoid;
  Choice* const choices_ = scratch<Choice, Mixture>(rows_);
  std::vector<RowBlock> blocks_;
};

template <bool kVnni>
void experts(Threads& threads, const ExpertsArgs& a) {
  Mixture(a).run<kVnni>(threads);
}

}  // namespace radixserve::ISA
