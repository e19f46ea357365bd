// The kernels of one instruction set. core/plan/backend.h describes them.
#pragma once

#include "core/plan/backend.h"

// These have no use for vectors, so one copy serves every instruction set.
namespace pyconv::cpu::common {
extern const FilterAlgorithm kDirectFilter;
void generic(const GenericProblem&, const Context&);
}  // namespace pyconv::cpu::common

namespace pyconv::cpu::PYCONV_ISA {

using common::generic, common::kDirectFilter;

std::span<const PoolAlgorithm* const> pool_algorithms();
void patches(const PatchProblem&, const void* source, void* target, const Context&);
void convert(const Conversion&, const Context&);
size_t map_reduce_scratch_size(const MapReduce&, size_t limit);
void map_reduce(const MapReduce&, void* const* operands, size_t scratch_size, const Context&);

extern const ConvAlgorithm kAmx, kFft, kScatter, kDot, kDepthwise, kThin, kWinograd, kImplicitGemm,
    kDirect;
extern const NormKernel kNorm;
extern const FilterAlgorithm kTiledFilter, kPolyphaseFilter, kFftFilter, kAsFloatFilter;

}  // namespace pyconv::cpu::PYCONV_ISA
