#include "bindings/torch/libtorch.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace pyconv::torch {
namespace {

// A library that `import torch` has loaded.
struct Library {
  explicit Library(const char* file) : handle(dlopen(file, RTLD_NOW | RTLD_NOLOAD)) {}

  template <class Function>
  void find(Function*& function, const std::string& name) const {
    function = handle ? reinterpret_cast<Function*>(dlsym(handle, name.c_str())) : nullptr;
    if (!function) throw std::runtime_error("this PyTorch does not export " + name);
  }

  template <class Result = int32_t>
  Result call(const std::string& name) const {
    Result (*function)();
    find(function, name);
    return function();
  }

  void* handle;
};

void load_shim(const Library& library) {
  library.find(shim.new_library, "aoti_torch_library_init_impl");
  library.find(shim.add_kernel, "torch_library_impl");
  library.find(shim.delete_library, "aoti_torch_delete_library_object");
  library.find(shim.list_size, "torch_list_size");
  library.find(shim.list_item, "torch_list_get_item");
  library.find(shim.delete_list, "torch_delete_list");
  library.find(shim.new_undefined, "aoti_torch_new_uninitialized_tensor");
  library.find(shim.delete_tensor, "aoti_torch_delete_tensor_object");
  library.find(shim.is_defined, "aoti_torch_is_defined");
  library.find(shim.rank, "aoti_torch_get_dim");
  library.find(shim.shape, "aoti_torch_get_sizes");
  library.find(shim.strides, "aoti_torch_get_strides");
  library.find(shim.dtype, "aoti_torch_get_dtype");
  library.find(shim.device_type, "aoti_torch_get_device_type");
  library.find(shim.device_index, "aoti_torch_get_device_index");
  library.find(shim.data, "torch_get_const_data_ptr");
  library.find(shim.writable_data, "torch_get_mutable_data_ptr");
  library.find(shim.copy, "aoti_torch_copy_");
  library.find(shim.thread_count, "torch_get_num_threads");
  shim.cpu = library.call("aoti_torch_device_type_cpu");
  shim.cuda = library.call("aoti_torch_device_type_cuda");
  shim.dtypes = {{{library.call("aoti_torch_dtype_float32"), {PYCONV_FLOAT, 32, 1}},
                  {library.call("aoti_torch_dtype_bfloat16"), {PYCONV_BFLOAT, 16, 1}},
                  {library.call("aoti_torch_dtype_float16"), {PYCONV_FLOAT, 16, 1}},
                  {library.call("aoti_torch_dtype_float64"), {PYCONV_FLOAT, 64, 1}},
                  {library.call("aoti_torch_dtype_int64"), {PYCONV_INT, 64, 1}},
                  {library.call("aoti_torch_dtype_uint8"), {PYCONV_UINT, 8, 1}}}};
}

// The mangled name of at::space::name, whose first parameter is a tensor, and then `parameters`.
// c++filt shows the declarations.
std::string mangled(const std::string& space, const std::string& name, const char* parameters) {
  return "_ZN2at" + std::to_string(space.size()) + space + std::to_string(name.size()) + name +
         "ERKNS_6TensorE" + parameters;
}

std::string conv_backward_name(const char* space) {
  return mangled(space, "convolution_backward",
                 "S3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_bS8_lSt5arrayIbLm3EE");
}

void load_convolution(const Library& library) {
  library.find(aten.convolution, mangled("native", "_convolution",
                                         "S3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_lbbbb"));
  library.find(aten.convolution_backward[0], conv_backward_name("native"));
  library.find(aten.conv_backend, mangled("native", "select_conv_backend",
                                          "S3_RKSt8optionalIS1_EN3c108ArrayRefINS8_6SymIntEEESB_SB_"
                                          "bSB_SA_NS8_16OptionalArrayRefISA_EE"));
  library.find(aten.conv_memory_format,
               mangled("native", "_determine_backend_memory_format", "S3_NS0_11ConvBackendE"));
  aten.context = library.call<void*>("_ZN2at13globalContextEv");
  library.find(aten.uses_cudnn, "_ZNK2at7Context16userEnabledCuDNNEv");
  library.find(aten.allows_tf32, "_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE");
}

void load_pools(const Library& library, const char* space, Aten::Pools (&by_axes)[2]) {
  for (const int axes : {2, 3}) {
    Aten::Pools& pools = by_axes[axes == 3];
    const std::string max = "max_pool" + std::to_string(axes) + "d_with_indices";
    const std::string avg = "avg_pool" + std::to_string(axes) + "d";
    library.find(pools.max, mangled(space, max, "N3c108ArrayRefIlEES6_S6_S6_b"));
    library.find(pools.max_backward,
                 mangled(space, max + "_backward", "S3_N3c108ArrayRefIlEES6_S6_S6_bS3_"));
    library.find(pools.avg, mangled(space, avg, "N3c108ArrayRefIlEES6_S6_bbSt8optionalIlE"));
    library.find(pools.avg_backward,
                 mangled(space, avg + "_backward", "S3_N3c108ArrayRefIlEES6_S6_bbSt8optionalIlE"));
  }
}

void load_upsamplings(const Library& library, const char* space, Aten::Upsamplings (&by_mode)[2]) {
  for (const bool is_exact : {false, true}) {
    const auto load = [&](auto& kernels, const char* axes, const std::string& scales) {
      const std::string name =
          std::string(is_exact ? "_upsample_nearest_exact" : "upsample_nearest") + axes;
      library.find(kernels.forward, mangled(space, name, "N3c108ArrayRefIlEE") + scales);
      library.find(kernels.backward,
                   mangled(space, name + "_backward", "N3c108ArrayRefIlEES6_") + scales);
    };
    load(by_mode[is_exact].first, "2d", "St8optionalIdES8_");
    load(by_mode[is_exact].second, "3d", "St8optionalIdES8_S8_");
  }
}

void load_norms(const Library& library, const char* space, Aten::Norms& norms) {
  library.find(norms.batch, mangled(space, "native_batch_norm", "RKSt8optionalIS1_ES7_S7_S7_bdd"));
  library.find(norms.batch_backward, mangled(space, "native_batch_norm_backward",
                                             "S3_RKSt8optionalIS1_ES7_S7_S7_S7_bdSt5arrayIbLm3EE"));
  library.find(norms.group, mangled(space, "native_group_norm", "RKSt8optionalIS1_ES7_lllld"));
  library.find(norms.group_backward, mangled(space, "native_group_norm_backward",
                                             "S3_S3_S3_RKSt8optionalIS1_EllllSt5arrayIbLm3EE"));
  library.find(norms.layer,
               mangled(space, "native_layer_norm", "N3c108ArrayRefIlEERKSt8optionalIS1_ESA_d"));
  library.find(norms.layer_backward,
               mangled(space, "native_layer_norm_backward",
                       "S3_N3c108ArrayRefIlEES3_S3_RKSt8optionalIS1_ESA_St5arrayIbLm3EE"));
}

}  // namespace

void load_libtorch() {
  const Library cpu("libtorch_cpu.so"), cuda("libtorch_cuda.so");
  load_shim(cpu);
  cpu.find(aten.empty_on_cpu,
           "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb");
  load_convolution(cpu);
  aten.has_names = reinterpret_cast<decltype(aten.has_names)>(
      dlsym(cpu.handle, "_ZN2at4impl9has_namesEPKN3c1010TensorImplE"));
  load_pools(cpu, "cpu", aten.pools[0]);
  load_upsamplings(cpu, "cpu", aten.upsamplings[0]);
  load_norms(cpu, "cpu", aten.norms[0]);
  if (!cuda.handle) return;
  cuda.find(shim.current_stream, "aoti_torch_get_current_cuda_stream");
  cuda.find(aten.empty_on_gpu,
            "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_"
            "10ScalarTypeESt8optionalINS1_6DeviceEE");
  cuda.find(aten.convolution_backward[1], conv_backward_name("cuda"));
  load_pools(cuda, "cuda", aten.pools[1]);
  load_upsamplings(cuda, "cuda", aten.upsamplings[1]);
  load_norms(cuda, "cuda", aten.norms[1]);
  cuda.find(aten.cudnn_batch_norm,
            mangled("cuda", "cudnn_batch_norm", "S3_RKSt8optionalIS1_ES7_S7_bdd"));
  cuda.find(aten.cudnn_batch_norm_backward,
            mangled("cuda", "cudnn_batch_norm_backward", "S3_S3_RKSt8optionalIS1_ES7_S7_S7_dS3_"));
}

}  // namespace pyconv::torch
