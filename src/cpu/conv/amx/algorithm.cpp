// bfloat16 on Intel's matrix unit, for all three passes (product.h, data.cpp, weights.cpp).
//
// Limits   kMaxPhases, and a whole tile. The unit takes subnormal numbers for zeros.
// Wins     unless its tiles are nearly empty: it multiplies 16 times as fast as AVX-512 does.
#include "cpu/conv/amx/instructions.h"
#include "cpu/conv/amx/passes.h"
#include "cpu/conv/amx/product.h"
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

const char* refusal(const ConvProblem& p) {
  if (p.dtype != DType::kBFloat16) return "it takes only bfloat16";
  if (!amx::is_usable()) return "it needs a CPU with AMX";
  if (tile_size(p) < int64_t{kTileBytes}) return kTileIsTooSmall;
  const float padding = p.input.padding.value;
  if (std::bit_cast<uint32_t>(padding) & 0xffff) return "padding_value is not a bfloat16 number";
  double phases = 1;
  for (const Axis& axis : p.window.axes) phases *= axis.stride;
  const bool fits = p.pass != Pass::kBackwardData || phases <= amx::kMaxPhases;
  return fits ? nullptr : "the product of the strides is above 256";
}

amx::Estimate estimate(const ConvProblem& p) {
  return p.pass == Pass::kBackwardWeight ? amx::estimate_weights(p) : amx::estimate_data(p);
}

// What channels-first tensors cost it, beyond what they cost the other algorithms.
double reordering_cycles(const ConvProblem& p) {
  const auto elements = [](Order order, int64_t outer, int64_t channels, int64_t positions) {
    const bool reorders = order == Order::kChannelsFirst && channels > 1 && positions > 1;
    return reorders ? 1.0 * outer * channels * positions : 0;
  };
  const double weights = elements(p.w_order, p.filters, p.group_channels(), p.window.taps());
  return elements(p.x_order, p.batch, p.channels, p.window.inputs()) +
         elements(p.y_order, p.batch, p.filters, p.window.outputs()) +
         (p.pass == Pass::kBackwardWeight ? 8 * weights : 0);
}

const char* reluctance(const ConvProblem& p) {
  constexpr double kVectorProductsPerCycle = 24;
  const double products =
      1.0 * p.batch * p.window.outputs() * p.window.taps() * p.filters * p.group_channels();
  const double saved = products / kVectorProductsPerCycle - estimate(p).steps * amx::kStepCycles;
  if (saved < 0) return "its tiles would be nearly empty";
  if (saved < reordering_cycles(p)) return "putting channels last would cost more than it saves";
  return p.window.taps() > 128 && is_willing(kFft, p) ? "fft needs fewer multiplications" : nullptr;
}

size_t scratch_size(const ConvProblem& p) { return estimate(p).scratch_size; }

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  if (p.pass != Pass::kBackwardWeight) return amx::run_data(p, data, context);
  if (amx::run_weights(p, data, context)) return;
  ConvProblem again = p;
  again.scratch_limit = scratch_size(p);
  kImplicitGemm.run(again, data, context);
}

}  // namespace

const ConvAlgorithm kAmx{.name = "amx",
                         .refusal = refusal,
                         .reluctance = reluctance,
                         .scratch_size = scratch_size,
                         .run = run,
                         .mixes_orders = true,
                         .fuses_input = reads_x,
                         .fuses_epilogue = always,
                         .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
