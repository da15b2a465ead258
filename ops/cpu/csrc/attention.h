// Paged causal attention, with the norms, RoPE, the cache write and the gates fused in.
//
// Every query runs an online softmax over blocks of keys at fixed absolute positions, in ascending
// order. A block that neighbouring queries share is read and packed once for all of them. Sharing,
// chunking and threading thus decide who visits a block together, and never a query's arithmetic.
#pragma once

#include "activation.h"
#include "pool.h"
#include "rotary.h"

namespace radixserve::ISA {

// Packed keys and values of one block fit the first-level cache together.
constexpr int kBlockKeys = 64;
// Enough rows to make packing a block cheap, few enough that their sums stay in the second level.
constexpr int kTaskRows = 192;
// Weights are relative to a score that moves up only when another passes it by this many powers of two.
// Most blocks then need neither their maximum across the lanes nor a rescaling of the sums.
constexpr float kHeadroom = 16, kNoBase = -1e30f;

// One key head, for a run of queries. A row is one query head of one query.
template <class F>
class AttentionTask {
 public:
  AttentionTask(const AttentionArgs& args, const Pool<F>& pool, int head, int first, int count)
      : a(args), pool_(pool), head_(head), first_(first), count_(count) {}

  void run() {
    begin_rows();
    const int visits = plan_visits();
    const uint32_t* entries[2][kBlockKeys];
    fetch_ = locate(visits_[0], entries[0]);
    for (int i = 0; i < visits; ++i) {
      const Visit& visit = visits_[i];
      const FetchList rest =
          std::exchange(fetch_, i + 1 < visits ? locate(visits_[i + 1], entries[(i + 1) % 2]) : FetchList{});
      const uint32_t* const* const block = entries[i % 2];
      const int first = visit.first * group_, end = visit.end * group_;
      if (visit.end - visit.first == 1 && *a.next_pool)
        Errands::mine().add(block + visit.skipped, block + visit.keys, rest.words, a.pool, *a.next_pool);
      if (F::kDot && end - first <= kTileRows) {
        for_each_tile(first, end, [&]<int R>(int row) { attend<R, F::kDot>(visit, row, block); });
      } else {
        pack(visit, block, rest);
        for_each_tile(first, end, [&]<int R>(int row) { attend<R, false>(visit, row, block); });
      }
    }
    end_rows();
  }

 private:
  // Queries [first, end) of this task read keys [skipped, keys) of the block at `position`.
  struct Visit {
    const int32_t* slots;
    int position, skipped, keys, first, end;
    bool masked;  // whether any of them sees less than the whole block
  };
  struct Row {
    float base;            // the score whose weight is 1
    int oldest, position;  // the first and the last key that it sees
  };
  static constexpr size_t kValueStride = F::words(kBlockKeys) * kBand;
  static constexpr int kVectors = kBlockKeys / kLanes;

  int token(int query) const { return a.queries ? (*a.queries)[first_ + query] : first_ + query; }
  int position(int query) const { return rows_[query * group_].position; }
  int oldest(int query) const { return rows_[query * group_].oldest; }
  int sequence(int query) const { return (*a.sequences)[token(query)]; }

  const float* inputs(int query) const { return a.qkv + token(query) * h.width() + head_ * group_ * h.dim; }
  float* outputs(int query) const {
    return a.out + (size_t(first_ + query) * h.queries + head_ * group_) * h.dim;
  }

  __attribute__((noinline)) void begin_rows() {
    const int dim = h.dim, pairs = a.rotary_pairs, width = width_;
    for (int query = 0, row = 0; query < count_; ++query) {
      prefetch(inputs(std::min(query + kTokensAhead, count_ - 1)), group_ * dim);
      const int position = (*a.positions)[token(query)], oldest = oldest_seen(position, h.window, h.chunked);
      const float *x = inputs(query), *angles = a.rotary + size_t(token(query)) * 2 * pairs;
      float scale = h.scale * kLog2E;
      if (h.growth) scale *= 1 + h.growth * std::log1p(float((position + 1) / h.growth_period));
      for (int head = head_ * group_, end = head + group_; head < end; ++head, ++row, x += dim) {
        const RotatedHead q(x, dim, a.query_norm, angles, pairs);
        uint32_t* const to = queries_ + row * query_stride_;
        for (int i = 0; i < width; i += kPanel)
          F::store_row(to, i, q.at(i) * scale, q.at(i + kLanes) * scale);
        rows_[row] = {a.sinks ? a.sinks[head] * kLog2E : kNoBase, oldest, position};
        totals_[row] = Vec{a.sinks ? 1.f : 0.f};
      }
    }
    std::fill_n(sums_, count_ * group_ * width, 0.f);
  }

  // Whether a query has the same slots as the one before it, up to position `end`.
  bool shares(int query, int end) const {
    for (int s = sequence(query - 1) + 1; s <= sequence(query); ++s) {
      if ((*a.shared)[s] < end) return false;
    }
    return true;
  }

  int plan_visits() {
    int earliest = oldest(0), last = 0, visits = 0;
    for (int query = 0; query < count_; ++query) {
      earliest = std::min(earliest, oldest(query));
      last = std::max(last, position(query));
    }
    visits_ = scratch<Visit, Visit>(size_t(last / kBlockKeys + 1) * count_);
    for (int start = earliest / kBlockKeys * kBlockKeys; start <= last; start += kBlockKeys) {
      for (int query = 0; query < count_; ++query) {
        if (position(query) < start || oldest(query) >= start + kBlockKeys) continue;
        const int skipped = std::max(oldest(query) - start, 0);
        const int keys = std::min(kBlockKeys, position(query) + 1 - start);
        const int32_t* slots = a.slots->data + (*a.starts)[sequence(query)] + start;
        const bool masked = skipped || keys < kBlockKeys;
        Visit* open = visits ? &visits_[visits - 1] : nullptr;
        if (open && open->position == start && open->end == query && shares(query, start + kBlockKeys)) {
          // A sequence may have no slots before its own window, so the one that sees furthest back leads.
          if (skipped < open->skipped) open->slots = slots, open->skipped = skipped;
          open->keys = std::max(open->keys, keys);
          open->masked |= masked;
          ++open->end;
        } else {
          visits_[visits++] = {slots, start, skipped, keys, query, query + 1, masked};
        }
      }
    }
    return visits;
  }

  // Finds a block's entries, and lists them for fetching. Those left out repeat one, masked later.
  FetchList locate(const Visit& visit, const uint32_t** entries) const {
    const Pool<F> pool = pool_;
    const int32_t* slots = visit.slots;
    const int skipped = visit.skipped, keys = visit.keys, head = head_;
    for (int key = skipped; key < keys; ++key) entries[key] = pool.entry(slots[key], head);
    std::fill_n(entries, skipped, entries[skipped]);
    std::fill(entries + keys, entries + kBlockKeys, entries[keys - 1]);
    return {entries + skipped, entries + keys, 2 * pool.words};
  }

  // With few rows this waits for memory, so it keeps ahead of itself: through the `rest` of this block,
  // and on into the next. Keys past the last are left stale, since masking replaces their scores.
  __attribute__((noinline)) void pack(const Visit& visit, const uint32_t* const* entries, FetchList rest) {
    const Pool<F> pool = pool_;
    const int count = visit.keys, ahead = ceil_div(kAheadWords, rest.words) + F::kPerWord;
    uint32_t *const keys = keys_, *const values = values_;
    FetchList following = fetch_;
    for (int first = 0, asked = rest.next - entries; first < round_up(count, kStepWords * F::kPerWord);
         first += kLanes) {
      ROLLED for (int key = first; key < first + kLanes; key += F::kPerWord) {
        for (; asked < std::min(key, count) + ahead; ++asked) {
          if (asked < count) {
            rest.fetch_one();
          } else if (following.next != following.end) {
            following.fetch_one();
          }
        }
        pool.pack_values(entries + key, values + key / F::kPerWord * kBand, kValueStride);
      }
      pool.pack_keys(entries + first, keys + column_at(first, pool.words * kBand));
    }
    fetch_.next = following.next;
  }

  // A masked key gets a weight of exactly 0, so it makes no difference whether a tile computes it.
  template <int R, bool kUnpacked>
  __attribute__((noinline)) void attend(const Visit& visit, int first, const uint32_t* const* entries) {
    const Row* rows = rows_ + first;
    int keys = visit.masked ? 0 : kBlockKeys;
    for (int r = 0; r < R && keys < kBlockKeys; ++r) {
      keys = std::clamp(rows[r].position + 1 - visit.position, keys, kBlockKeys);
    }

    Vec scores[R][kVectors];
    const uint32_t* const queries = queries_ + first * query_stride_;
    const Pool<F> pool = pool_;
    FetchList fetch = fetch_;
    if constexpr (kUnpacked) {
      ROLLED for (int v = 0; v * kLanes < keys; ++v) {
        Vec sums[R] = {};
        pool.multiply_keys(entries + v * kLanes, queries, query_stride_, sums, fetch);
        unrolled<R>([&](auto r) ALWAYS_INLINE { scores[r][v] = sums[r]; });
      }
    } else {
      multiply<F, R>({queries, query_stride_, keys_, size_t(pool.words) * kBand, pool.words,
                      reinterpret_cast<float*>(scores), kBlockKeys},
                     fetch_, ceil_div(keys, kPanel));
    }
    if (visit.masked) {
      for (int r = 0; r < R; ++r)
        mask(scores[r], rows[r].oldest - visit.position, rows[r].position - visit.position);
    }

    bool passed = false;
    for (int r = 0; r < R; ++r) passed |= any_above(highest(scores[r]) - rows[r].base, splat(kHeadroom));
    if (passed) {
      for (int r = 0; r < R; ++r) rebase(first + r, max_across(highest(scores[r]))[0]);
    }

    alignas(64) uint32_t weights[R][F::row_words(kBlockKeys)];
    Vec* const totals = totals_ + first;
    for (int r = 0; r < R; ++r) {
      const auto weight = [&, base = splat(rows[r].base)](int v) ALWAYS_INLINE {
        return F::kDot ? rough_exp2(scores[r][v] - base) : exp2(scores[r][v] - base);
      };
      Vec total = totals[r];
      UNROLL for (int v = 0; v < kVectors; v += 2) {
        const Vec x = weight(v), y = weight(v + 1);
        total += x + y;
        F::store_row(weights[r], v * kLanes, x, y);
      }
      totals[r] = total;
    }

    const Product p{weights[0],     F::row_words(kBlockKeys), values_,        kValueStride,
                    F::words(keys), sums_ + first * width_,   size_t(width_), true};
    if constexpr (kUnpacked) {
      int at = 0;
      for (; at + kBand <= width_; at += kBand) pool.template multiply_values<R, 2>(entries, p, at, fetch);
      if (at < width_) pool.template multiply_values<R, 1>(entries, p, at, fetch);
      fetch_.next = fetch.next;
    } else {
      multiply<F, R>(p, fetch_, width_ / kPanel);
    }
  }

  // Keeps keys [oldest, newest] of the block.
  static INLINE void mask(Vec* scores, int oldest, int newest) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints key = lane_numbers() + v * kLanes;
      scores[v] = ((key >= oldest) & (key <= newest)) ? scores[v] : splat(-INFINITY);
    }
  }

  static INLINE Vec highest(const Vec* scores) {
    Vec peak = scores[0];
    UNROLL for (int v = 1; v < kVectors; ++v) peak = max(peak, scores[v]);
    return peak;
  }

  INLINE void rebase(int row, float peak) {
    if (!(peak - rows_[row].base > kHeadroom)) return;
    const Vec fade = exp2(splat(std::exchange(rows_[row].base, peak) - peak));
    totals_[row] *= fade;
    for (float *sum = sums_ + row * width_, *end = sum + width_; sum < end; sum += kLanes)
      store(sum, load(sum) * fade);
  }

  __attribute__((noinline)) void end_rows() const {
    const int dim = h.dim;
    for (int query = 0, row = 0; query < count_; ++query) {
      prefetch(outputs(std::min(query + kTokensAhead, count_ - 1)), group_ * dim);
      const float* gates = h.gated ? inputs(query) + (h.queries + 2 * h.keys) * dim : nullptr;
      float* const out = outputs(query);
      for (int at = 0, end = group_ * dim; at < end; at += dim, ++row) {
        const float* const sums = sums_ + row * width_;
        const Vec scale = 1 / sum_across(totals_[row]);
        for (int i = 0; i < dim; i += kLanes) {
          const Vec v = load(sums + i) * scale;
          store_first(out + at + i, gates ? gated(v, load_first(gates + at + i, dim - i)) : v, dim - i);
        }
      }
    }
  }

  const AttentionArgs& a;
  const Heads& h = a.heads;
  const Pool<F> pool_;
  const int head_, first_, count_;
  const int group_ = h.queries / h.keys, width_ = pool_.width;
  const size_t query_stride_ = F::row_words(width_);
  Row* const rows_ = scratch<Row, Row>(count_ * group_);
  Vec* const totals_ = scratch<Vec, Row>(count_ * group_);  // softmax's denominators, spread over the lanes
  float* const sums_ = scratch<float, Row>(count_ * group_ * width_);
  uint32_t* const queries_ = scratch<uint32_t, Row>(count_ * group_ * query_stride_);
  uint32_t* const keys_ = scratch<uint32_t, Visit>(2 * kBlockKeys * F::words(round_up(width_, kBand)));
  uint32_t* const values_ = keys_ + kBlockKeys * pool_.words;
  Visit* visits_ = nullptr;
  FetchList fetch_;
};

template <class F>
void attention_in(Threads& threads, const AttentionArgs& a) {
  const Heads& h = a.heads;
  const Pool<F> pool{a.pool, h.keys, round_up(h.dim, kHeadAlign)};
  const auto slot = [&](int token) {
    return (*a.slots)[(*a.starts)[(*a.sequences)[token]] + (*a.positions)[token]];
  };
  const auto keys = [&](int token) { return a.qkv + token * h.width() + h.queries * h.dim; };
  threads.for_each(ceil_div(a.positions->size, kTokensAhead), [&](int task) {
    const int first = task * kTokensAhead, end = std::min(first + kTokensAhead, a.positions->size);
    for (int token = first; token < end; ++token) {
      prefetch(keys(token), 2 * h.keys * h.dim);
      for (int head = 0; head < h.keys; ++head) prefetch(pool.entry(slot(token), head), 2 * pool.words);
    }
    for (int token = first; token < end; ++token) {
      const float *key = keys(token), *angles = a.rotary + size_t(token) * 2 * a.rotary_pairs;
      for (int head = 0; head < h.keys; ++head, key += h.dim) {
        pool.write(slot(token), head, RotatedHead(key, h.dim, a.key_norm, angles, a.rotary_pairs),
                   NormedRow(key + h.keys * h.dim, h.dim, {}));
      }
    }
  });

  // Queries are cut into as few runs as keep every thread busy, since each run reads its own keys.
  const int queries = a.queries ? a.queries->size : a.positions->size;
  if (queries == 0) return;
  const int wanted =
      std::max(ceil_div(2 * threads.count(), h.keys), ceil_div(queries * (h.queries / h.keys), kTaskRows));
  const int length = ceil_div(queries, wanted), runs = ceil_div(queries, length);
  threads.for_each(h.keys * runs, [&](int task) {
    const int first = task % runs * length;
    AttentionTask<F>(a, pool, task / runs, first, std::min(length, queries - first)).run();
  });
}

inline void attention(Threads& threads, const AttentionArgs& a) {
  a.bfloat16 ? attention_in<Format<true>>(threads, a) : attention_in<Format<false>>(threads, a);
}

}  // namespace radixserve::ISA
