// The few functions and constants used are declared here, so that building needs no cuBLAS and
// only those who use a GPU download it.
#include "cuda/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "core/api/error.h"
#include "cuda/capture.h"
#include "cuda/card.h"

namespace pyconv::cuda {
namespace {

// The two versions agree on all that is used here.
struct Version {
  const char *name, *pip_folder;
};
constexpr Version kVersions[] = {{"libcublas.so.13", "nvidia/cu13/lib"},
                                 {"libcublas.so.12", "nvidia/cublas/lib"}};

constexpr int kStatusAllocFailed = 3;
constexpr int kCompute32F = 68, kCompute32FPedantic = 69, kCompute64F = 70,
              kCompute32FFastTf32 = 77;
constexpr int kDisallowReducedPrecisionReduction = 16;
constexpr int kDefaultAlgorithm = -1;

std::filesystem::path file_of(const void* symbol) {
  Dl_info info;
  return dladdr(symbol, &info) ? info.dli_fname : "";
}

// A copy that is already loaded, or pip's beside this package, or CUDA_HOME's, or the system's.
void* open_library() {
  for (const Version& version : kVersions) {
    if (void* loaded = dlopen(version.name, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  }
  for (const auto& [name, pip_folder] : kVersions) {
    std::vector paths{file_of(kVersions).parent_path() / ".." / pip_folder / name};
    if (const char* home = std::getenv("CUDA_HOME"))
      paths.push_back(std::filesystem::path(home) / "lib64" / name);
    paths.emplace_back(name);
    for (const auto& path : paths) {
      if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
    }
  }
  return nullptr;
}

struct Library {
  void* handle = open_library();

  // Converts to whichever function pointer it initialises.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };
  Symbol find(const char* name) const { return {handle ? dlsym(handle, name) : nullptr}; }

  int (*get_property)(libraryPropertyType, int*) = find("cublasGetProperty");
  int (*create)(void**) = find("cublasCreate_v2");
  int (*set_math_mode)(void*, int) = find("cublasSetMathMode");
  int (*set_stream)(void*, void*) = find("cublasSetStream_v2");
  int (*set_workspace)(void*, void*, size_t) = find("cublasSetWorkspace_v2");
  int (*gemm)(void* handle, int transpose_a, int transpose_b, int64_t m, int64_t n, int64_t k,
              const void* alpha, const void* a, cudaDataType, int64_t lda, int64_t a_batch,
              const void* b, cudaDataType, int64_t ldb, int64_t b_batch, const void* beta, void* c,
              cudaDataType, int64_t ldc, int64_t c_batch, int64_t batch, int compute_type,
              int algorithm) = find("cublasGemmStridedBatchedEx_64");

  // A handle serves one call at a time, and is never destroyed.
  std::mutex mutex;
  std::map<int, std::vector<void*>> idle_handles;
};

Library& library() {
  static Library library;
  return library;
}

void check(int status) {
  if (status == kStatusAllocFailed) fail(PYCONV_ERROR_MEMORY, "cuBLAS is out of GPU memory");
  if (status != 0) fail(PYCONV_ERROR_CUDA, "cuBLAS failed with status ", status);
}

void* take_handle(int device) {
  const std::lock_guard lock(library().mutex);
  void* handle;
  if (auto& idle = library().idle_handles[device]; !idle.empty()) {
    handle = idle.back();
    idle.pop_back();
  } else {
    const BesideCapture beside;
    check(library().create(&handle));
    check(library().set_math_mode(handle, kDisallowReducedPrecisionReduction));
  }
  return handle;
}

cudaDataType type_of(const Matrices& matrices) {
  constexpr cudaDataType kTypes[] = {CUDA_R_64F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
  return kTypes[int(matrices.dtype)];
}

// How cuBLAS, whose matrices are column-major, sees one of `rows` by `columns`.
struct ColumnMajor {
  bool transposed;
  int64_t leading;

  ColumnMajor(const Matrices& m, int64_t rows, int64_t columns)
      : transposed(m.row != 1 || (columns > 1 && m.column < rows)),
        leading(transposed ? std::max(m.row, columns) : std::max(m.column, rows)) {}
};

}  // namespace

const char* cublas_refusal(const Device& device, DType dtype) {
  if (dtype == DType::kBFloat16 && !is_ampere_or_later(device))
    return "cuBLAS needs an sm_80 GPU for bfloat16";
  return device.is_described || library().gemm ? nullptr
                                               : "cuBLAS was not found; install the cuda13 extra";
}

std::string describe_cublas() {
  if (!library().gemm) return "not found, so some layers are slower; install the cuda13 extra";
  int major, minor;
  check(library().get_property(MAJOR_VERSION, &major));
  check(library().get_property(MINOR_VERSION, &minor));
  return concat(major, ".", minor, ", ", file_of(reinterpret_cast<void*>(library().gemm)).string());
}

Cublas::Cublas(const Device& device, void* stream, std::span<std::byte> workspace, bool allow_tf32)
    : device_(device.id), allow_tf32_(allow_tf32 && is_ampere_or_later(device)) {
  if (device.is_described) return;
  handle_ = take_handle(device_);
  check(library().set_stream(handle_, stream));  // which forgets the workspace
  check(library().set_workspace(handle_, workspace.data(), workspace.size()));
}

Cublas::~Cublas() {
  if (!handle_) return;
  const std::lock_guard lock(library().mutex);
  library().idle_handles[device_].push_back(handle_);
}

void Cublas::multiply(const Matrices& a, const Matrices& b, const Matrices& c, ProductSize size,
                      float c_factor) const {
  if (ColumnMajor(c, size.rows, size.columns).transposed) {
    std::swap(size.rows, size.columns);
    return multiply(transposed(b), transposed(a), transposed(c), size, c_factor);
  }
  // Some of cuBLAS's kernels index with 32 bits, in the 64-bit interface too. So the longest side
  // is cut until no operand spans more, at a power of two to keep its alignment.
  const int64_t down = (size.rows - 1) * std::max(a.row, c.row);
  const int64_t across = (size.columns - 1) * std::max(b.column, c.column);
  const int64_t deep = (size.depth - 1) * std::max(a.column, b.row);
  const int64_t along = (size.batch - 1) * std::max({a.batch, b.batch, c.batch});
  if (down + across + deep + along >= INT32_MAX) {
    const int64_t longest = std::max({down, across, along, deep < kLongestSumSpan ? 0 : deep});
    const auto side = longest == along    ? &ProductSize::batch
                      : longest == down   ? &ProductSize::rows
                      : longest == across ? &ProductSize::columns
                                          : &ProductSize::depth;
    ProductSize first = size, start{};
    size.*side -= start.*side = first.*side = std::bit_floor(uint64_t(size.*side - 1));
    multiply(a, b, c, first, c_factor);
    return multiply(shifted(a, start.rows, start.depth, start.batch),
                    shifted(b, start.depth, start.columns, start.batch),
                    shifted(c, start.rows, start.columns, start.batch), size,
                    start.depth > 0 ? 1 : c_factor);
  }
  if (!handle_) return;
  const ColumnMajor av(a, size.rows, size.depth), bv(b, size.depth, size.columns);
  const bool wide = a.dtype == DType::kFloat64;
  const double doubles[] = {1, c_factor};
  const float floats[] = {1, c_factor};
  const void* alpha = wide ? static_cast<const void*>(doubles) : floats;
  const void* beta = wide ? static_cast<const void*>(doubles + 1) : floats + 1;
  // The environment can lower the default type for float32 data, as NVIDIA_TF32_OVERRIDE does. The
  // pedantic type is float32 in every phase. It would deny 16-bit data the tensor cores.
  const int compute_type = wide                         ? kCompute64F
                           : a.dtype != DType::kFloat32 ? kCompute32F
                           : allow_tf32_                ? kCompute32FFastTf32
                                                        : kCompute32FPedantic;
  check(library().gemm(handle_, av.transposed, bv.transposed, size.rows, size.columns, size.depth,
                       alpha, a.data, type_of(a), av.leading, a.batch, b.data, type_of(b),
                       bv.leading, b.batch, beta, c.data, type_of(c),
                       ColumnMajor(c, size.rows, size.columns).leading, c.batch, size.batch,
                       compute_type, kDefaultAlgorithm));
}

}  // namespace pyconv::cuda
