#pragma once

#include "swapline/rule.hpp"

// The built-in rules, with the arguments, defaults and meanings of torch.optim. Any number may
// change between steps. A group's state fields may not, so `amsgrad`, and whether there is
// momentum at all, are fixed by its first parameter.
namespace swapline {

/// Fields: exp_avg, exp_avg_sq and, with `amsgrad`, max_exp_avg_sq.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  bool amsgrad = false;
  bool maximize = false;

  const RuleKernel& kernel() const;
  RuleScalars scalars(std::uint64_t step) const;
  void validate() const;
};

/// As AdamW, but `weight_decay` is added to the gradient.
struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;

  const RuleKernel& kernel() const;
  RuleScalars scalars(std::uint64_t step) const;
  void validate() const;
};

/// Fields: momentum_buffer, if `momentum` is not zero.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  const RuleKernel& kernel() const;
  RuleScalars scalars(std::uint64_t step) const;
  void validate() const;
};

/// Fields: sum.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;

  static const RuleKernel& kernel();
  RuleScalars scalars(std::uint64_t step) const;
  void validate() const;
};

/// The sign of a momentum, with decoupled weight decay. Fields: exp_avg.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
  bool maximize = false;

  static const RuleKernel& kernel();
  RuleScalars scalars(std::uint64_t step) const;
  void validate() const;
};

}  // namespace swapline
