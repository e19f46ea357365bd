// A lower bound of a weight gradient's S (core/conv/guard.h) for when neither image is dense, as on
// both sides of a ReLU. Sums over each image alone then prove nothing, since the two might never be
// nonzero together. But S is at least the sum of any of its terms, and a few in a hundred suffice.
#pragma once

#include <functional>

#include "cpu/conv/winograd/tiles.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

// A group has an operand for each phase of x, and this one for y.
inline constexpr int64_t kY = -1;

using ChannelFactor = std::function<double(int64_t group, int64_t phase, int64_t channel)>;

// Whether each weight's sum of |x||y| reaches the product of its two channels' factors, within a
// `share` of the tiles. The answer does not depend on the number of threads.
template <class W>
bool sample_reaches(const ConvProblem&, const Operands&, const Tiles&, double share,
                    const ChannelFactor&);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
