#include "swapper/optimizer/whole_names.hpp"

#include <fmt/core.h>

#include <map>
#include <unordered_map>

namespace swapline::optimizer {
namespace {

bool is_unnamed_member(const Parameter& parameter) {
  return parameter.kind == SwapKind::member &&
         parameter.id.starts_with(parameter.partition + "/member");
}

/// Unnamed members run on from one rank's partition into the next one's, and each begins at 0.
void name_members(const std::vector<const Layout*>& ranks,
                  const std::map<std::size_t, std::size_t>& others,
                  std::vector<std::vector<std::string>>& names) {
  struct Member {
    const Parameter* parameter;
    std::string* name;
  };
  std::map<std::pair<std::size_t, std::size_t>, std::vector<Member>> by_partition;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    std::map<std::size_t, std::size_t> partitions;  // So far, in each group.
    const std::vector<Parameter>& parameters = ranks[rank]->parameters;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const Parameter& one = parameters[index];
      if (one.kind != SwapKind::member) continue;
      if (index == 0 || parameters[index - 1].partition != one.partition) ++partitions[one.group];
      if (!is_unnamed_member(one) || one.count == 0) continue;
      by_partition[{one.group, partitions[one.group]}].push_back({&one, &names[rank][index]});
    }
  }
  std::map<std::size_t, std::size_t> begun;
  for (const auto& [place, members] : by_partition) {
    const std::size_t group = place.first;
    for (const Member& member : members) {
      if (member.parameter->first == 0) ++begun[group];
      // How members and other unnamed parameters of one group interleave is not recorded.
      *member.name = fmt::format("group{}/{}{}", group, others.contains(group) ? "member" : "param",
                                 begun[group] - 1);
    }
  }
}

}  // namespace

std::string rank_prefix(std::size_t rank) { return fmt::format("rank-{}/", rank); }

std::vector<std::vector<std::string>> whole_names(const std::vector<const Layout*>& ranks) {
  std::vector<std::vector<std::string>> names;
  std::map<std::size_t, std::size_t> unnamed;
  std::unordered_map<std::string, std::size_t> undeclared;
  for (const Layout* layout : ranks) {
    for (auto& [group, count] : unnamed) count = 0;
    std::vector<std::string>& own = names.emplace_back();
    for (const Parameter& one : layout->parameters) {
      if (one.kind == SwapKind::unnamed && count_of(one.shape) > 0) {
        own.push_back(fmt::format("group{}/param{}", one.group, unnamed[one.group]++));
      } else {
        own.push_back(one.kind == SwapKind::unnamed || is_unnamed_member(one) ? "" : one.id);
      }
      if (!one.is_slice && !own.back().empty()) ++undeclared[own.back()];
    }
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (std::string& name : names[rank]) {
      const auto holders = undeclared.find(name);
      if (holders != undeclared.end() && holders->second > 1) name.insert(0, rank_prefix(rank));
    }
  }
  name_members(ranks, unnamed, names);
  return names;
}

}  // namespace swapline::optimizer
