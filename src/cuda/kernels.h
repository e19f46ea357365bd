// The GPU's kernels. core/plan/backend.h describes them.
#pragma once

#include "core/plan/backend.h"

namespace pyconv::cuda {

std::span<const PoolAlgorithm* const> pool_algorithms();
void patches(const PatchProblem&, const void* source, void* target, const Context&);
void generic(const GenericProblem&, const Context&);
void convert(const Conversion&, const Context&);
size_t map_reduce_scratch_size(const MapReduce&, size_t limit);
void map_reduce(const MapReduce&, void* const* operands, size_t scratch_size, const Context&);

extern const PadKernel kPad;
extern const NormKernel kNorm;
extern const ConvAlgorithm kFft, kBanded, kDiagonal, kChannelwise, kSignal, kHalo, kStencil, kThin,
    kImplicitSm90, kImplicitSm80, kGemm, kDirect;

}  // namespace pyconv::cuda
