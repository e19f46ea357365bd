// A plan is a short list of steps over numbered tensors: the call's inputs, its outputs and its
// scratch. A step is a kernel launch, or a staged loop over pieces. Each operation has a planner
// function that checks the call and writes that list.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "core/api/error.h"
#include "core/plan/backend.h"
#include "core/tensor/geometry.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor.h"

namespace pyconv {

class Plan;

struct Operation {
  const char* name;
  const char* inputs[kMaxCallOperands];  // names; null past the last
  const char* outputs[kMaxCallOperands];
  unsigned shapes_allowed;   // bit i: input i may be given as a shape
  unsigned aliases_allowed;  // bit i: an output may be input i's exact alias
  void (*planner)(Plan&, const pyconv_options&);
  unsigned storages_refused;  // PYCONV_STORED_* bits; signs take a copy, which needs staging
  bool takes_every_type;
  unsigned hosts_allowed;  // bit i: input i may be in host memory, beside arrays on a GPU
};

class Plan {
 public:
  using Step = std::function<void(Addresses, const Context&)>;

  Plan(const Operation& operation, const pyconv_options& options,
       std::span<const pyconv_tensor* const> inputs, std::span<const pyconv_tensor* const> outputs);

  // ---- For planners ----

  const Backend& backend() const { return *backend_; }
  const Device& device() const { return device_; }
  size_t scratch_limit() const { return scratch_limit_; }
  // The type of the first input, which `input` requires of the others.
  DType dtype() const { return dtype_; }
  // Fails if that type is an integer or, unless `or_complex`, complex.
  void require_floating_point(bool or_complex = false) const;
  // Fails if that type only holds images.
  void require_arithmetic() const;

  bool has_input(int index) const { return index < input_count_ && operands_[index].present; }
  bool wants(int index) const { return index < output_count_ && result(index).present; }
  // Whether it is, though the plan is for a GPU.
  bool is_on_host(int index) const { return index < input_count_ && operands_[index].is_on_host; }
  const char* input_name(int index) const { return operation_.inputs[index]; }

  DType input_type(int index) const { return operands_[index].tensor.dtype; }
  const Tensor& input(int index) const { return input(index, dtype_); }
  const Tensor& input(int index, DType dtype) const;
  // Fails if the tensor, which is a view of input `index`, was given as a shape.
  void require_values(int index) const;
  // The caller's output, checked against `layout`; or a new one with that layout.
  const Tensor& output(int index, const Layout& layout, const char* algorithm);
  // The caller's output as it is. It has no values if the plan is to lay it out.
  const Tensor& given_output(int index) const { return result(index).tensor; }
  void set_choice(int index, const char* algorithm, std::string reasons);
  void set_geometry(const Geometry& geometry) { geometry_ = geometry; }

  // The same for activations, which planners always see as (N, C, *spatial).
  Tensor input_image(int index) const { return input_image(index, dtype_); }
  Tensor input_image(int index, DType dtype) const;
  Tensor output_image(int index, Layout layout, const char* algorithm);
  Order order_of(const Layout& image) const { return image.nearest_order(natural_order_); }
  // Fails unless input `index` has the shape that the caller would write for `image`.
  void require_image_shape(int index, const Shape& image) const;

  void add_step(size_t scratch_size, Step step);
  // `operands` are the functor's inputs and then its results, and must broadcast together.
  // If they are complex, the functor is applied to each part on its own.
  void add_map_reduce(const Functor& functor, DType dtype, std::span<const Tensor* const> operands,
                      std::span<const double> constants = {});
  void add_map_reduce(std::string_view functor, std::initializer_list<Tensor> operands,
                      std::initializer_list<double> constants = {});
  void add_zero_fill(const Tensor& output);
  // Readies the plan to run.
  void finish();

  // ---- For callers ----

  struct Operand {
    bool present = false;
    bool given = false;  // the caller described its memory
    bool is_on_host = false;
    Tensor tensor;
    std::optional<Bounds> bounds;  // if it has values, and at least one
    const char* algorithm = nullptr;
    std::string reasons;
  };

  const char* name() const { return operation_.name; }
  const Operand& result(int index) const { return operands_[input_count_ + index]; }
  size_t scratch_size() const { return scratch_size_; }
  // Of a convolution or a pooling; any other has no axes.
  const Geometry& geometry() const { return geometry_; }
  // `constants`, unless null, replace those of every map-reduce.
  void run(const void* const* inputs, void* const* outputs, const pyconv_execution&,
           const double* constants) const;

 private:
  Storage checked_storage(int slot, const pyconv_tensor& tensor, uint8_t bits) const;
  void adopt(int slot, const pyconv_tensor& tensor, uint8_t storage);
  const char* name_of(int slot) const;
  void check_addresses(void* const* slots) const;

  const Operation& operation_;
  const Backend* backend_ = nullptr;
  Device device_{};
  DType dtype_ = DType::kFloat32;
  Order natural_order_;  // that of a row-major activation
  size_t scratch_limit_;
  int input_count_, output_count_;
  Operand operands_[kMaxCallOperands];  // slots: the inputs, then the outputs

  Geometry geometry_;
  std::vector<Step> steps_;
  size_t scratch_size_ = 0;
};

void plan_conv(Plan&, const pyconv_options&);
void plan_conv_backward(Plan&, const pyconv_options&);
void plan_conv_transpose(Plan&, const pyconv_options&);
void plan_conv_transpose_backward(Plan&, const pyconv_options&);
void plan_im2col(Plan&, const pyconv_options&);
void plan_col2im(Plan&, const pyconv_options&);
void plan_max_pool(Plan&, const pyconv_options&);
void plan_max_pool_backward(Plan&, const pyconv_options&);
void plan_avg_pool(Plan&, const pyconv_options&);
void plan_avg_pool_backward(Plan&, const pyconv_options&);
void plan_add(Plan&, const pyconv_options&);
void plan_multiply(Plan&, const pyconv_options&);
void plan_multiply_backward(Plan&, const pyconv_options&);
void plan_multiply_double_backward(Plan&, const pyconv_options&);
void plan_norm(Plan&, const pyconv_options&);
void plan_norm_backward(Plan&, const pyconv_options&);
void plan_filter(Plan&, const pyconv_options&);
// Any functor by name. An output that the caller did not lay out has the broadcast shape. Its
// constants come with each run, so one plan serves them all.
void plan_functor(Plan&, const Functor&);

}  // namespace pyconv
