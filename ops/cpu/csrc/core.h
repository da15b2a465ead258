// What the bindings and the kernels share: each operation's arguments, and the table of kernels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "threads.h"

namespace radixserve {

// A pool stores slots in pages, head by head within a page: one head's keys for neighbouring slots
// are contiguous, and the memory in use still grows from the front, a page at a time.
constexpr int kPageSlots = 64;
// Heads are padded with zeros to whole panels of the widest instruction set.
constexpr int kHeadAlign = 32;
constexpr int kMaxHeadDim = 512;
// The product's loop takes this many words a step, so that little but arithmetic is left in it.
constexpr int kStepWords = 4;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// An array that changes with each step. Recorded operations point at it, so one recording serves
// every batch size.
struct Input {
  const int32_t* data = nullptr;
  int size = 0;
  int32_t operator[](int i) const { return data[i]; }
};

// As in ops/specs.py. With any but kNone, each panel is half gates, half the values that they scale.
enum class Activation { kNone, kSilu, kGelu, kClamped };
enum class Encoding { kFloat32, kBfloat16, kMxfp4, kFp8, kInt8 };
enum class Weighting { kSoftmax, kRenormalised, kSigmoid };

// The inputs that share a scale in mxfp4, and in fp8. Both are padded with zeros to whole groups.
constexpr int kGroupInputs = 32, kBlockInputs = 128;

// The size of one column of a quantized weight, with its scales.
constexpr int column_bytes(Encoding encoding, int inputs) {
  return round_up(inputs, kGroupInputs) / (encoding == Encoding::kMxfp4 ? 2 : 1) +
         4 * ceil_div(inputs, kBlockInputs);
}

// A weight in bands: [bands, words, band columns] of 32-bit words. A word is one float32, or
// two bfloat16 from neighbouring inputs. Words are padded with zeros to whole steps.
// int8.h and encodings.h have the other layouts. Experts' weights follow each other, and so do their biases.
struct Matrix {
  const uint32_t* data;
  const float *bias, *scales;  // in the panels' column order, or null. Only int8 has scales.
  int inputs, outputs;
  Encoding encoding;
  Activation activation;
};

struct Norm {
  const float* weight;  // null for no norm
  float eps;
};

// One matrix of a Quantized in ops/specs.py.
struct PackArgs {
  const uint8_t* data;
  const void* scales;
  Encoding encoding;
  int inputs, rows;
  bool gated;
  uint32_t* out;  // zeroed
};

struct EmbedArgs {
  const Input* token_ids;
  Matrix table;
  float scale;
  float* out;  // [tokens, table.inputs]
};

struct RotaryArgs {
  const Input* positions;
  const float* frequencies;
  int pairs;
  float scale;
  float* out;  // [tokens, 2, pairs]: cosines, then sines
};

struct GatherArgs {
  const Input* rows;
  const float* x;
  int width;
  float* out;
};

struct CopyArgs {
  const float* source;  // `count` rows of `width`, `stride` apart, like the target
  int count, width;
  size_t stride;
  float* target;
};

struct LinearArgs {
  const Input* rows;  // only its size is read
  const float* x;     // [rows, weight.inputs]
  Norm norm;
  Matrix weight;
  const float* residual;  // [rows, weight.outputs], or null
  float* out;             // [rows, weight.outputs]
  const Matrix* next;     // the weights that are read after these; their data is null if none are known
};

struct AddNormedArgs {
  const Input* rows;  // only its size is read
  const float* x;     // [rows, width], like the residual and the result
  int width;
  Norm norm;
  const float* residual;
  float* out;
};

struct ExpertsArgs {
  const Input* rows;  // only its size is read
  const float* x;     // [rows, down.outputs], like shared, the residual and the result
  Norm norm;
  const float* logits;  // [rows, logit_columns]: the experts', and perhaps the shared expert's gate
  int logit_columns, count, chosen;
  Weighting weighting;
  Matrix gate_up, down;
  const float *shared, *residual;  // either may be null
  float* out;
};

// As in ops/specs.py.
struct DeltaHeads {
  int keys, values, key_dim, value_dim, taps;

  int channels() const { return 2 * keys * key_dim + values * value_dim; }
  size_t matrices_size() const { return size_t(values) * key_dim * value_dim; }
  size_t state_size() const { return matrices_size() + (taps - 1) * channels(); }
};

struct DeltaNetArgs {
  const Input* positions;  // [tokens]
  const Input* sequences;  // [tokens]
  const Input* own;        // [sequences]
  const Input* saves;      // [tokens]
  const float* qkvz;       // [tokens, heads.channels() + values * value_dim]
  const float* ba;         // [tokens, 2, values]
  DeltaHeads heads;
  const float* convolution;  // [taps, channels]
  const float *rate, *bias;  // [values]
  Norm norm;
  float* store;  // [states, heads.state_size()]
  float* out;    // [tokens, values, value_dim]
};

// As in ops/specs.py.
struct Heads {
  int queries, keys, dim, window;
  bool chunked;
  float scale;
  bool gated;
  float growth;
  int growth_period;

  bool same_slots(const Heads& o) const { return keys == o.keys && dim == o.dim && window == o.window; }
  // Of a token's queries, keys, values and gates.
  size_t width() const { return size_t(queries * (1 + gated) + 2 * keys) * dim; }
};

// The first key that a query at `position` sees.
constexpr int oldest_seen(int position, int window, bool chunked) {
  if (!window) return 0;
  return chunked ? position / window * window : std::max(position + 1 - window, 0);
}

struct AttentionArgs {
  const Input* positions;  // [tokens]
  const Input* sequences;  // [tokens]
  const Input* queries;    // the tokens that need an answer, ascending; null for all
  const Input* starts;     // [sequences], into slots
  const Input* slots;
  const Input* shared;  // [sequences], leading slots in common with the sequence before
  const float* qkv;     // [tokens, heads.width()]
  const float* rotary;  // [tokens, 2, rotary_pairs]
  int rotary_pairs;
  Norm query_norm, key_norm;
  Heads heads;
  const float* sinks;  // [heads.queries] or null
  uint32_t* pool;      // [pages, heads.keys, kPageSlots, 2, padded heads.dim]
  bool bfloat16;
  float* out;                        // [queries, heads.queries, heads.dim]
  const uint32_t* const* next_pool;  // the next attention's if it has the same slots, or null
};

struct SampleArgs {
  const float* logits;  // [rows, vocab]
  int rows, vocab;
  const float* temperature;
  const int32_t* top_k;
  const float* top_p;
  const float* min_p;
  const double* draws;  // in [0, 1)
  int32_t* out;
};

struct LogprobsArgs {
  const float* logits;  // [rows, vocab]
  int rows, vocab;
  const int32_t* tokens;
  int top;
  float* chosen;      // [rows]
  int32_t* top_ids;   // [rows, top]
  float* top_values;  // [rows, top]
};

// kernels.cpp is compiled once for each instruction set, and each build fills one of these.
struct Kernels {
  int panel_columns, strip_columns;
  void (*pack)(Threads&, const PackArgs&);
  void (*embed)(Threads&, const EmbedArgs&);
  void (*rotary)(Threads&, const RotaryArgs&);
  void (*gather)(Threads&, const GatherArgs&);
  void (*copy)(Threads&, const CopyArgs&);
  void (*linear)(Threads&, const LinearArgs&);
  void (*add_normed)(Threads&, const AddNormedArgs&);
  void (*experts)(Threads&, const ExpertsArgs&);
  void (*delta_net)(Threads&, const DeltaNetArgs&);
  void (*attention)(Threads&, const AttentionArgs&);
  void (*sample)(Threads&, const SampleArgs&);
  void (*logprobs)(Threads&, const LogprobsArgs&);
};

}  // namespace radixserve
