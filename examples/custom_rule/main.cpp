// Fits a million weights to a target with RMSprop, a rule that Swapline does not have built in.

#include <cmath>
#include <iostream>
#include <swapline/swapline.hpp>
#include <vector>

struct RmsProp {
  static constexpr std::string_view name = "rmsprop";
  static constexpr std::array<std::string_view, 1> fields = {"square_avg"};
  static constexpr bool pure = true;  // So it gets the gradient log.

  float lr = 1e-2F;
  float alpha = 0.99F;
  float eps = 1e-8F;

  struct Scalars {
    float lr, alpha, eps;
  };
  Scalars scalars(std::uint64_t /*step*/) const { return {lr, alpha, eps}; }

  static void update(const Scalars& s, float& weight, float gradient, std::array<float, 1>& state) {
    state[0] = s.alpha * state[0] + (1 - s.alpha) * gradient * gradient;
    weight -= s.lr * gradient / (std::sqrt(state[0]) + s.eps);
  }
};

/// Returns the root mean square error that is left.
double fit(const char* directory) {
  using namespace swapline::literals;
  constexpr std::uint64_t count = 1'000'000;
  std::vector<std::uint16_t> weight_bits(count);
  std::vector<std::uint16_t> gradient_bits(count);
  const swapline::TensorView weights{weight_bits.data(), swapline::DType::bf16, {count}};
  const swapline::TensorView gradient{gradient_bits.data(), swapline::DType::bf16, {count}};

  swapline::OptimizerSwapper swapper({.paths = {directory}, .memory = 4_MiB}, RmsProp{});
  const swapline::SwapId id = swapper.add("weights", weights);

  std::vector<float> error(count);
  swapline::StepResult result;
  for (int step = 0; step < 100; ++step) {
    swapline::convert(weights, swapline::view_of(error));
    for (std::size_t at = 0; at < count; ++at) error[at] -= static_cast<float>(at) / count;
    swapline::convert(swapline::view_of(error), gradient);
    swapper.set_gradient(id, gradient);
    result = swapper.step();
  }
  std::cout << "wrote " << swapline::format_size(swapper.stats().bytes_written) << '\n';
  return result.grad_norm / std::sqrt(count);
}

int main(int argc, char** argv) {
  try {
    const double error = fit(argc > 1 ? argv[1] : ".");
    std::cout << "error " << error << '\n';
    return error < 0.01 ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
