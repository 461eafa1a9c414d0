#pragma once

#include <map>
#include <optional>
#include <vector>

#include "swapper/optimizer/context.hpp"

namespace swapline::optimizer {

/// Takes in groups and parameters: checks them, gives them IDs and finds ties. A refusal changes
/// nothing.
class Registry {
 public:
  explicit Registry(Context& context) : context_(context) {}

  std::size_t add_group(Rule rule);
  Rule& rule_of(std::size_t group);
  const std::deque<Rule>& rules() const { return rules_; }
  /// Checks the hyperparameters as they are now.
  void validate_rules() const;

  /// Without `id`, the parameter is unnamed.
  SwapId add(const std::optional<SwapId>& id, const TensorView& weights,
             const ParameterOptions& options, bool stored);
  SwapId add_flat_partition(std::size_t group, std::span<const FlatMember> members, unsigned rank);

  void move_weights(ParameterRange range, const TensorView& weights);

 private:
  using Address = std::pair<int, std::uintptr_t>;  // A GPU, or -1, and an address there.
  using AddressMap =
      std::map<Address, std::pair<std::uintptr_t, std::size_t>>;  // To end, parameter.

  struct Counts {
    std::size_t parameters = 0;
    std::size_t partitions = 0;
  };

  void prepare_group(std::size_t group);
  Parameter describe(std::string id, const TensorView& weights, const ParameterOptions& options,
                     bool stored) const;
  Parameter describe_member(const FlatMember& member, std::string id, std::size_t group) const;
  static std::optional<std::size_t> find_overlap(const AddressMap& addresses,
                                                 const Parameter& parameter);
  static void record(AddressMap& addresses, const Parameter& parameter, std::size_t index);
  void note_home(const Parameter& parameter, std::size_t index);
  void insert(Parameter parameter);

  Context& context_;
  std::deque<Rule> rules_;
  std::vector<Counts> counts_;
  AddressMap addresses_;
};

/// Throws unless `scale` suits weights of this type.
void check_scale(DType dtype, float scale);

}  // namespace swapline::optimizer
