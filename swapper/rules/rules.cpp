#include "swapline/rules.hpp"

#include <algorithm>
#include <limits>

#include "aio/fail.hpp"
#include "swapper/rules/kernels.hpp"

namespace swapline {
namespace {

using detail::kernel_of;
using detail::pack;
using namespace rules;

void require_nonnegative(std::string_view name, double value) {
  if (value >= 0 && value <= std::numeric_limits<float>::max()) return;
  fail(ErrorCode::invalid_argument, "{} must be finite and at least 0, not {}", name, value);
}

void require_fraction(std::string_view name, double value) {
  if (value >= 0 && value < 1) return;
  fail(ErrorCode::invalid_argument, "{} must be at least 0 and below 1, not {}", name, value);
}

float rounded(double value) { return static_cast<float>(value); }
float sign_of(bool maximize) { return maximize ? -1 : 1; }

template <class AnyAdam>
void validate_adam(const AnyAdam& rule) {
  require_nonnegative("lr", rule.lr);
  require_fraction("beta1", rule.beta1);
  require_fraction("beta2", rule.beta2);
  require_nonnegative("eps", rule.eps);
  require_nonnegative("weight_decay", rule.weight_decay);
}

template <class AnyAdam>
RuleScalars adam_scalars(const AnyAdam& rule, std::uint64_t step, double decay) {
  const double correction1 = 1 - std::pow(rule.beta1, step);
  const double correction2 = 1 - std::pow(rule.beta2, step);
  return pack(AdamScalars{sign_of(rule.maximize), rounded(decay), rounded(1 - rule.beta1),
                          rounded(rule.beta2), rounded(1 - rule.beta2),
                          rounded(1 / std::sqrt(correction2)), rounded(rule.eps),
                          rounded(rule.lr / correction1)});
}

}  // namespace

const RuleKernel& AdamW::kernel() const {
  return amsgrad ? kernel_of<AdamKernel<true, true>> : kernel_of<AdamKernel<true, false>>;
}

RuleScalars AdamW::scalars(std::uint64_t step) const {
  return adam_scalars(*this, step, 1 - lr * weight_decay);
}

void AdamW::validate() const { validate_adam(*this); }

const RuleKernel& Adam::kernel() const {
  return amsgrad ? kernel_of<AdamKernel<false, true>> : kernel_of<AdamKernel<false, false>>;
}

RuleScalars Adam::scalars(std::uint64_t step) const {
  return adam_scalars(*this, step, weight_decay);
}

void Adam::validate() const { validate_adam(*this); }

const RuleKernel& Sgd::kernel() const {
  return momentum != 0 ? kernel_of<MomentumKernel> : kernel_of<SgdKernel>;
}

RuleScalars Sgd::scalars(std::uint64_t step) const {
  SgdScalars s{sign_of(maximize), rounded(weight_decay), rounded(lr), 1, 0, 1, 0};
  if (momentum == 0) return pack(s);  // A buffer, if the group has one, rests.
  s.buffer_keeps = step == 1 ? 0 : rounded(momentum);
  s.buffer_takes = step == 1 ? 1 : rounded(1 - dampening);
  s.gradient_share = nesterov ? 1 : 0;
  s.buffer_share = nesterov ? rounded(momentum) : 1;
  return pack(s);
}

void Sgd::validate() const {
  require_nonnegative("lr", lr);
  require_nonnegative("momentum", momentum);
  require_nonnegative("dampening", dampening);
  require_nonnegative("weight_decay", weight_decay);
  if (nesterov && (momentum == 0 || dampening != 0)) {
    fail(ErrorCode::invalid_argument, "nesterov needs momentum, and no dampening");
  }
}

const RuleKernel& Adagrad::kernel() { return kernel_of<AdagradKernel>; }

RuleScalars Adagrad::scalars(std::uint64_t step) const {
  return pack(AdagradKernel::Scalars{
      sign_of(maximize), rounded(weight_decay), step == 1 ? rounded(initial_accumulator_value) : 0,
      rounded(eps), rounded(lr / (1 + static_cast<double>(step - 1) * lr_decay))});
}

void Adagrad::validate() const {
  require_nonnegative("lr", lr);
  require_nonnegative("lr_decay", lr_decay);
  require_nonnegative("weight_decay", weight_decay);
  require_nonnegative("initial_accumulator_value", initial_accumulator_value);
  require_nonnegative("eps", eps);
}

const RuleKernel& Lion::kernel() { return kernel_of<LionKernel>; }

RuleScalars Lion::scalars(std::uint64_t /*step*/) const {
  return pack(LionKernel::Scalars{sign_of(maximize), rounded(1 - lr * weight_decay), rounded(beta1),
                                  rounded(1 - beta1), rounded(beta2), rounded(1 - beta2),
                                  rounded(lr)});
}

void Lion::validate() const {
  require_nonnegative("lr", lr);
  require_fraction("beta1", beta1);
  require_fraction("beta2", beta2);
  require_nonnegative("weight_decay", weight_decay);
}

const RuleKernel* rules::find_builtin_kernel(std::string_view name) {
  static constexpr std::array all = {&kernel_of<AdamKernel<true, false>>,
                                     &kernel_of<AdamKernel<true, true>>,
                                     &kernel_of<AdamKernel<false, false>>,
                                     &kernel_of<AdamKernel<false, true>>,
                                     &kernel_of<SgdKernel>,
                                     &kernel_of<MomentumKernel>,
                                     &kernel_of<AdagradKernel>,
                                     &kernel_of<LionKernel>};
  const auto* found = std::ranges::find(all, name, &RuleKernel::name);
  return found != all.end() ? *found : nullptr;
}

bool rules::can_serve(const RuleKernel& kept, const RuleKernel& wanted) {
  return &kept == &wanted ||
         (&kept == &kernel_of<MomentumKernel> && &wanted == &kernel_of<SgdKernel>);
}

}  // namespace swapline
