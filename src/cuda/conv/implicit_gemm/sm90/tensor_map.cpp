#include "cuda/conv/implicit_gemm/sm90/tensor_map.h"

#include "core/api/error.h"
#include "cuda/driver.h"

namespace pyconv::cuda::implicit {
namespace {

// How far a raster's corners may lie from those of an image with one, two or three axes.
constexpr int kReach[] = {32767, 127, 15};

// The limits are those of the driver's manual. Checking them here covers described GPUs too.
void require_limit(bool holds, const char* subject) {
  if (!holds) fail(PYCONV_ERROR_INTERNAL, subject, " is past the TMA's limits");
}

void require_tensor(const void* data, std::span<const cuuint64_t> lengths,
                    const cuuint64_t* outer_strides) {
  require_limit(is_aligned(data), "an address");
  for (size_t i = 0; i < lengths.size(); ++i) {
    require_limit(lengths[i] >= 1 && lengths[i] <= uint64_t{1} << 32, "a length");
    require_limit(i == 0 || (outer_strides[i - 1] % 16 == 0 && outer_strides[i - 1] >> 40 == 0),
                  "a stride");
  }
}

CUtensorMapDataType data_type(Math math) {
  return math == Math::k3xTf32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
         : math == Math::kTf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                               : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

// `arguments` are those between the data and the interleaving.
template <class Encode, class... Arguments>
CUtensorMap encode_map(Encode* encode, const Product& p, int rank, const void* data, int row_bytes,
                       Arguments... arguments) {
  const CUtensorMapSwizzle swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, data_type(p.math), rank, const_cast<void*>(data), arguments...,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // the runtime has not yet given this thread one
    check(cudaSetDevice(p.device.id));
    result = attempt();
  }
  if (result != CUDA_SUCCESS)
    fail(PYCONV_ERROR_CUDA, "the driver refused a tensor map with error ", int{result});
  return map;
}

}  // namespace

CUtensorMap box_map(const Product& p, const void* data, const std::array<BoxAxis, 4>& axes) {
  const int size = element_size(p.math);
  cuuint64_t lengths[4], strides[4];
  cuuint32_t box[4], steps[] = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    lengths[i] = axes[i].length;
    strides[i] = axes[i].stride * size;
    box[i] = axes[i].box;
  }
  require_tensor(data, {lengths, 4}, strides + 1);
  for (const cuuint32_t length : box) require_limit(length >= 1 && length <= 256, "a box");
  if (p.device.is_described) return {};
  return encode_map(PYCONV_DRIVER(cuTensorMapEncodeTiled), p, 4, data, box[0] * size, lengths,
                    strides + 1, box, steps);
}

int spatial_axes(const Window& window) {
  const auto is_trivial = [](const Axis& a) { return a.is_identity() && a.input == 1; };
  return !is_trivial(window.depth()) ? 3 : !is_trivial(window.height()) ? 2 : 1;
}

int64_t room_to_spare(const Window& window, const Axis& a) {
  const int64_t after = a.source(a.output - 1, a.kernel - 1) + 1 - a.input;
  const int64_t cropped = std::min<int64_t>({a.before, after, 0});
  return kReach[spatial_axes(window) - 1] - a.stride -
         std::max({a.span() - cropped, a.before, after});
}

CUtensorMap raster_map(const Product& p, const void* data, std::span<const RasterAxis> axes,
                       int row_bytes, int pixels) {
  const int size = element_size(p.math);
  cuuint64_t lengths[5] = {cuuint64_t(p.groups) * p.stored_channels}, strides[4] = {};
  cuuint32_t steps[5] = {1};
  int lower[4], upper[4];  // the raster's ends, from those of the image
  for (size_t i = 0; i < axes.size(); ++i) {
    const RasterAxis& a = axes[i];
    lengths[i + 1] = a.length;
    strides[i] = a.stride * size;
    steps[i + 1] = a.step;
    lower[i] = a.corner;
    upper[i] = a.corner + (a.count - 1) * a.step + 1 - a.length;
  }
  require_tensor(data, {lengths, axes.size() + 1}, strides);
  require_limit(pixels <= 1024, "a run of pixels");
  const int reach = kReach[axes.size() - 2];
  for (size_t i = 0; i + 1 < axes.size(); ++i) {
    const auto [least, most] = std::minmax(lower[i], upper[i]);
    require_limit(least >= -reach - 1 && most <= reach && steps[i + 1] <= 8, "a corner or a step");
  }
  if (p.device.is_described) return {};
  return encode_map(PYCONV_DRIVER(cuTensorMapEncodeIm2col), p, axes.size() + 1, data, row_bytes,
                    lengths, strides, lower, upper, row_bytes / size, pixels, steps);
}

}  // namespace pyconv::cuda::implicit
