// For fit_costs.py: reads an algorithm's number and a problem from each line, and prints its work.
#include <iostream>

#include "cpu/conv/work.h"

int main() {
  using namespace pyconv;
  using namespace pyconv::cpu::PYCONV_ISA;
  ConvProblem p{};
  for (int method, pass, bytes, is_last; std::cin >> method >> pass >> bytes >> is_last;) {
    p.pass = Pass(pass);
    p.dtype = bytes == 8 ? DType::kFloat64 : DType::kFloat32;
    p.x_order = p.y_order = p.w_order = is_last ? Order::kChannelsLast : Order::kChannelsFirst;
    std::cin >> p.batch >> p.groups >> p.channels >> p.filters;
    for (Axis& a : p.window.axes) {
      std::cin >> a.input >> a.output >> a.kernel >> a.stride >> a.dilation >> a.before;
    }
    if (p.pass == Pass::kBackwardData && p.window.outputs() == 1) {  // as core/conv/choice.cpp does
      for (Axis& a : p.window.axes) a.stride = a.dilation == 1 ? a.kernel : a.stride;
    }
    for (double count : work_of(Method(method), p)) std::cout << count << ' ';
    std::cout << '\n';
  }
}
