#include <cblas.h>

#include <cstring>

#include "network.hpp"

namespace train_lm {
namespace {

struct HostMath {
  static swapline::Place place() { return swapline::Place::host(); }
  static std::shared_ptr<void> allocate(std::size_t bytes) {
    return std::make_shared<float[]>(bytes / sizeof(float) + 1);
  }
  static void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

  template <class Function>
  static void for_each(std::size_t rows, std::size_t columns, Function function) {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = 0; column < columns; ++column) function(row, column);
    }
  }

  static void widen(const swapline::ConstTensorView& from, float* to) {
    swapline::convert(from, swapline::view_of({to, from.count()}));
  }
  static void narrow(float* from, const swapline::TensorView& to) {
    swapline::convert(swapline::view_of({from, to.count()}), to);
  }

  /// result = left * right + keep * result.
  static void multiply(Operand left, Operand right, kernels::Matrix result, float keep) {
    const auto size = [](std::size_t value) { return static_cast<blasint>(value); };
    const auto order = [](Operand one) { return one.transposed ? CblasTrans : CblasNoTrans; };
    cblas_sgemm(CblasRowMajor, order(left), order(right), size(result.rows), size(result.columns),
                size(left.columns()), 1, left.matrix.data, size(left.matrix.columns),
                right.matrix.data, size(right.matrix.columns), keep, result.data,
                size(result.columns));
  }
};

}  // namespace

std::unique_ptr<Model> host_model(Dimensions dimensions) {
  return std::make_unique<Network<HostMath>>(dimensions);
}

}  // namespace train_lm
