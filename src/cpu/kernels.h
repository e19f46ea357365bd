// The kernels of one instruction set. core/plan/backend.h describes them.
#pragma once

#include "core/plan/backend.h"

namespace pyconv::cpu::PYCONV_ISA {

std::span<const PoolAlgorithm* const> pool_algorithms();
void patches(const PatchProblem&, const void* source, void* target, const Context&);
void generic(const GenericProblem&, const Context&);
void convert(const Conversion&, const Context&);
size_t map_reduce_scratch_size(const MapReduce&, size_t limit);
void map_reduce(const MapReduce&, void* const* operands, size_t scratch_size, const Context&);

extern const ConvAlgorithm kAmx, kFft, kScatter, kDepthwise, kThin, kWinograd, kImplicitGemm,
    kDirect;
extern const NormKernel kNorm;
extern const FilterAlgorithm kTiledFilter, kPolyphaseFilter, kFftFilter, kAsFloatFilter,
    kDirectFilter;

}  // namespace pyconv::cpu::PYCONV_ISA
