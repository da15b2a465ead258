// Compiled once for each instruction set; setup.py has the flags.
#include "attention.h"
#include "linear.h"
#include "lookup.h"
#include "sample.h"

namespace radixserve::ISA {

extern const Kernels kernels{kPanel, embed, rotary, gather, linear, add_normed, attention, sample, logprobs};

}  // namespace radixserve::ISA
