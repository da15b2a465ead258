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

// One key head, for a run of queries. A row is one query head of one query.
template <class F>
class AttentionTask {
 public:
  AttentionTask(const AttentionArgs& args, const Pool<F>& pool, int head, int first, int count)
      : a(args), pool_(pool), head_(head), first_(first), count_(count) {}

  void run() {
    begin_rows();
    const int visits = plan_visits();
    const uint32_t* entries[kBlockKeys];
    locate(visits_[0], entries);
    for (int i = 0; i < visits; ++i) {
      const Visit& visit = visits_[i];
      fetch_.finish();
      pool_.pack_keys(entries, visit.keys, keys_);
      pool_.pack_values(entries, visit.keys, values_, kValueStride);
      if (i + 1 < visits) locate(visits_[i + 1], entries);
      for_each_tile(visit.first * group_, visit.end * group_, [&]<int R>(int row) { attend<R>(visit, row); });
    }
    end_rows();
  }

 private:
  // Queries [first, end) of this task read keys [skipped, keys) of the block at `position`.
  struct Visit {
    const int32_t* slots;
    int position, skipped, keys, first, end;
  };
  struct Row {
    Vec peak;              // the highest score so far, in each lane
    Vec total;             // the softmax's denominator, spread over the lanes
    int oldest, position;  // the first and the last key that it sees
  };
  static constexpr size_t kValueStride = F::words(kBlockKeys) * kPanel;

  int token(int query) const { return a.queries ? (*a.queries)[first_ + query] : first_ + query; }
  int position(int query) const { return rows_[query * group_].position; }
  int oldest(int query) const { return rows_[query * group_].oldest; }
  int sequence(int query) const { return (*a.sequences)[token(query)]; }

  int oldest_seen_from(int position) const {
    if (!h.window) return 0;
    return h.chunked ? position / h.window * h.window : std::max(position + 1 - h.window, 0);
  }

  void begin_rows() {
    for (int row = 0; row < count_ * group_; ++row) {
      const size_t t = token(row / group_), head = head_ * group_ + row % group_;
      const RotatedHead q(a.qkv + t * h.width() + head * h.dim, h.dim, a.query_norm,
                          a.rotary + t * 2 * a.rotary_pairs, a.rotary_pairs);
      const int position = (*a.positions)[t];
      float scale = h.scale * kLog2E;
      if (h.growth) scale *= 1 + h.growth * std::log1p(float((position + 1) / h.growth_period));
      for (int i = 0; i < width_; i += kPanel) {
        F::store_row(queries_ + row * query_stride_, i, q.at(i) * scale, q.at(i + kLanes) * scale);
      }
      rows_[row] = {splat(-INFINITY), Vec{}, oldest_seen_from(position), position};
      if (a.sinks) {
        rows_[row].peak = splat(a.sinks[head] * kLog2E);
        rows_[row].total[0] = 1;
      }
    }
    std::fill_n(sums_, count_ * group_ * width_, 0.f);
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
        Visit* open = visits ? &visits_[visits - 1] : nullptr;
        if (open && open->position == start && open->end == query && shares(query, start + kBlockKeys)) {
          // A sequence may have no slots before its own window, so the one that sees furthest back leads.
          if (skipped < open->skipped) open->slots = slots, open->skipped = skipped;
          open->keys = std::max(open->keys, keys);
          ++open->end;
        } else {
          visits_[visits++] = {slots, start, skipped, keys, query, query + 1};
        }
      }
    }
    return visits;
  }

  // Finds a block's entries, and lists them for fetching. Those left out repeat one, masked later.
  void locate(const Visit& visit, const uint32_t** entries) {
    const Pool<F> pool = pool_;
    const uint32_t** piece = pieces_;
    for (int key = visit.skipped, keys = visit.keys, head = head_; key < keys; ++key) {
      const uint32_t* entry = entries[key] = pool.entry(visit.slots[key], head);
      for (int w = 0; w < 2 * pool.words; w += FetchList::kPieceWords) *piece++ = entry + w;
    }
    fetch_ = {pieces_, piece};
    std::fill_n(entries, visit.skipped, entries[visit.skipped]);
    std::fill(entries + visit.keys, entries + kBlockKeys, entries[visit.keys - 1]);
  }

  // A masked key gets a weight of exactly 0, so it makes no difference whether a tile computes it.
  template <int R>
  void attend(const Visit& visit, int first) {
    constexpr int kVectors = kBlockKeys / kLanes;
    Row* rows = rows_ + first;
    int keys = 0;
    for (int r = 0; r < R; ++r) keys = std::max(keys, rows[r].position + 1 - visit.position);
    keys = std::min(keys, kBlockKeys);

    Vec scores[R][kVectors];
    multiply<F, R>({queries_ + first * query_stride_, query_stride_, keys_, size_t(pool_.words) * kPanel,
                    pool_.words, reinterpret_cast<float*>(scores), kBlockKeys},
                   fetch_, ceil_div(keys, kPanel));

    Vec fades[R];
    for (int r = 0; r < R; ++r) {
      const int visible = rows[r].position + 1 - visit.position;
      for (int v = visible / kLanes; v < kVectors; ++v) {
        const int left = visible - v * kLanes;
        scores[r][v] = left <= 0 ? splat(-INFINITY) : lane_numbers() < left ? scores[r][v] : splat(-INFINITY);
      }
      for (int v = 0, hidden = rows[r].oldest - visit.position; hidden > 0; ++v, hidden -= kLanes) {
        scores[r][v] = lane_numbers() < hidden ? splat(-INFINITY) : scores[r][v];
      }
      Vec peak = rows[r].peak;
      UNROLL for (int v = 0; v < kVectors; ++v) peak = max(peak, scores[r][v]);
      peak = max_across(peak);
      fades[r] = exp2(rows[r].peak - peak);
      rows[r].peak = peak;
    }

    alignas(64) uint32_t weights[R][F::row_words(kBlockKeys)];
    for (int r = 0; r < R; ++r) {
      const Vec peak = rows[r].peak;
      Vec total = rows[r].total * fades[r];
      UNROLL for (int v = 0; v < kVectors; v += 2) {
        const Vec x = exp2(scores[r][v] - peak), y = exp2(scores[r][v + 1] - peak);
        total += x + y;
        F::store_row(weights[r], v * kLanes, x, y);
      }
      rows[r].total = total;
    }

    multiply<F, R>({weights[0], F::row_words(kBlockKeys), values_, kValueStride, F::words(keys),
                    sums_ + first * width_, size_t(width_), fades},
                   fetch_, width_ / kPanel);
  }

  void end_rows() const {
    for (int row = 0; row < count_ * group_; ++row) {
      const size_t query = first_ + row / group_, head = head_ * group_ + row % group_;
      float* out = a.out + (query * h.queries + head) * h.dim;
      const float* gates = a.qkv + token(row / group_) * h.width() + (h.queries + 2 * h.keys + head) * h.dim;
      const Vec scale = 1 / sum_across(rows_[row].total);
      for (int i = 0; i < h.dim; i += kLanes) {
        const Vec v = load(sums_ + row * width_ + i) * scale;
        store_first(out + i, h.gated ? gated(v, load_first(gates + i, h.dim - i)) : v, h.dim - i);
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
  float* const sums_ = scratch<float, Row>(count_ * group_ * width_);
  uint32_t* const queries_ = scratch<uint32_t, Row>(count_ * group_ * query_stride_);
  uint32_t* const keys_ = scratch<uint32_t, Visit>(2 * kBlockKeys * pool_.words);
  uint32_t* const values_ = keys_ + kBlockKeys * pool_.words;
  Visit* visits_ = nullptr;
  const uint32_t* pieces_[kBlockKeys * 2 * kMaxHeadDim / FetchList::kPieceWords];
  FetchList fetch_;
};

template <class F>
void attention_in(Threads& threads, const AttentionArgs& a) {
  const Heads& h = a.heads;
  const Pool<F> pool{a.pool, h.keys, round_up(h.dim, kHeadAlign)};
  threads.for_each(a.positions->size, [&](int token) {
    const int slot = (*a.slots)[(*a.starts)[(*a.sequences)[token]] + (*a.positions)[token]];
    const float* keys = a.qkv + token * h.width() + h.queries * h.dim;
    const float* angles = a.rotary + size_t(token) * 2 * a.rotary_pairs;
    for (int head = 0; head < h.keys; ++head) {
      pool.write(slot, head, RotatedHead(keys + head * h.dim, h.dim, a.key_norm, angles, a.rotary_pairs),
                 NormedRow(keys + (h.keys + head) * h.dim, h.dim, {}));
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
