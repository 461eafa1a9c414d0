#pragma once

#include <any>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "swapline/dispatch.hpp"
#include "swapline/error.hpp"

namespace swapline {

inline constexpr std::size_t most_rule_fields = 8;

/// The numbers that one step applies to every element. The log keeps their bits.
using RuleScalars = std::array<float, 16>;

struct RuleBlock {
  std::size_t count;
  float* weights;
  const float* gradients;
  std::array<float*, most_rule_fields> state;
};

/// A rule's arithmetic.
struct RuleKernel {
  using Loop = void(const void* rule, const RuleScalars& scalars, const RuleBlock& block);

  std::string_view name;
  std::span<const std::string_view> fields;
  bool pure;
  detail::PerTarget<Loop> loops;
};

namespace detail {

template <class Scalars>
RuleScalars pack(const Scalars& scalars) {
  static_assert(std::is_trivially_copyable_v<Scalars> && sizeof(Scalars) <= sizeof(RuleScalars) &&
                    sizeof(Scalars) % sizeof(float) == 0,
                "a rule's Scalars is a struct of 1 to 16 floats");
  RuleScalars packed{};
  std::memcpy(packed.data(), &scalars, sizeof scalars);
  return packed;
}

template <class R>
inline constexpr bool is_pure = requires { requires R::pure; };

template <class R>
void apply_rule(const void* rule, const RuleScalars& packed, const RuleBlock& given) {
  constexpr std::size_t fields = std::size(R::fields);
  static_assert(fields <= most_rule_fields);
#ifdef __FAST_MATH__
  static_assert(!is_pure<R>, "-ffast-math would make a pure rule's replay depend on the CPU");
#endif
  typename R::Scalars scalars;
  std::memcpy(static_cast<void*>(&scalars), packed.data(), sizeof scalars);
  const RuleBlock block = given;
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (std::size_t index = 0; index < block.count; ++index) {
    float weight = block.weights[index];
    std::array<float, fields> state;
    for (std::size_t field = 0; field != fields; ++field) state[field] = block.state[field][index];
    if constexpr (is_pure<R>) {
      R::update(scalars, weight, block.gradients[index], state);
    } else {
      static_cast<const R*>(rule)->update(scalars, weight, block.gradients[index], state);
    }
    for (std::size_t field = 0; field != fields; ++field) block.state[field][index] = state[field];
    block.weights[index] = weight;
  }
}

template <class R>
inline constexpr RuleKernel kernel_of = {R::name, R::fields, is_pure<R>,
                                         Compiled<apply_rule<R>>::all};

}  // namespace detail

/// A copy of any element-wise rule: one from rules.hpp, or a struct of your own with these members.
///
///   static constexpr std::string_view name;
///   static constexpr std::array<std::string_view, N> fields;  // fp32 state, which starts at zero.
///   struct Scalars;                                           // Up to 16 floats.
///   Scalars scalars(std::uint64_t step) const;                // A parameter's steps count from 1.
///   void update(const Scalars&, float& weight, float gradient, std::array<float, N>& state) const;
///   void validate() const;                                    // Optional; throws.
///   static constexpr bool pure = true;                        // Optional.
///
/// `update` runs on several threads at once. A pure rule gets the gradient log, which replays past
/// steps: its `update` is static, depends on its arguments alone, and calls no maths function but
/// sqrt and the other exact ones. Rename it whenever its arithmetic changes.
class Rule {
 public:
  template <class R>
    requires requires(const R& rule) { rule.scalars(std::uint64_t{1}); }
  Rule(R rule)  // NOLINT(google-explicit-constructor): any rule is a Rule.
      : object_(std::move(rule)), operations_(&operations_of<R>) {}

  /// Throws if the rule has another type.
  template <class R>
  R& as() {
    if (R* rule = std::any_cast<R>(&object_)) return *rule;
    throw Error(ErrorCode::invalid_argument,
                "the rule is " + in_quotes(kernel().name) + ", not the type that was asked for");
  }

  const void* address() const { return operations_->address(object_); }
  const RuleKernel& kernel() const { return operations_->kernel(address()); }
  RuleScalars scalars(std::uint64_t step) const { return operations_->scalars(address(), step); }
  void validate() const { operations_->validate(address()); }

 private:
  struct Operations {
    const void* (*address)(const std::any&);
    const RuleKernel& (*kernel)(const void*);
    RuleScalars (*scalars)(const void*, std::uint64_t);
    void (*validate)(const void*);
  };

  template <class R>
  static constexpr Operations operations_of = {
      [](const std::any& object) -> const void* { return std::any_cast<R>(&object); },
      []([[maybe_unused]] const void* rule) -> const RuleKernel& {
        if constexpr (requires(const R& own) { own.kernel(); }) {
          return static_cast<const R*>(rule)->kernel();
        } else {
          return detail::kernel_of<R>;
        }
      },
      [](const void* rule, std::uint64_t step) {
        return detail::pack(static_cast<const R*>(rule)->scalars(step));
      },
      []([[maybe_unused]] const void* rule) {
        if constexpr (requires(const R& own) { own.validate(); }) {
          static_cast<const R*>(rule)->validate();
        }
      }};

  std::any object_;
  const Operations* operations_;
};

}  // namespace swapline
