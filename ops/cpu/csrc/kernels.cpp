// Compiled once for each instruction set; setup.py has the flags.
#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "sample.h"

namespace radixserve::ISA {

extern const Kernels kernels{kPanel,     kStrip,  pack,      embed,     rotary, gather,  linear,
                             add_normed, experts, delta_net, attention, sample, logprobs};

}  // namespace radixserve::ISA
