// The pooling kernels, from the most particular to the most general.
#pragma once

#include "core/plan/context.h"
#include "core/pool/problem.h"

namespace pyconv::cuda {

// Whether every offset fits an int.
bool fits_int(const PoolProblem&);
// Whether each pixel is a whole number of aligned 16-byte packs.
bool has_whole_packs(const PoolProblem&);

// These three take only undilated, shallow windows without indices, with offsets that fit an int.
// Their refusals check the rest.
const char* halves_refusal(const PoolProblem&);
const char* strips_refusal(const PoolProblem&);
const char* columns_refusal(const PoolProblem&);
void pool_in_halves(const PoolProblem&, const PoolData&, const Context&);
void pool_in_strips(const PoolProblem&, const PoolData&, const Context&);
void pool_in_columns(const PoolProblem&, const PoolData&, const Context&);

const char* lines_refusal(const PoolProblem&);
void pool_in_lines(const PoolProblem&, const PoolData&, const Context&);

const char* scatter_refusal(const PoolProblem&);
void pool_by_scattering(const PoolProblem&, const PoolData&, const Context&);

void pool_any_forward(const PoolProblem&, const PoolData&, const Context&);
void pool_any_backward(const PoolProblem&, const PoolData&, const Context&);

}  // namespace pyconv::cuda
