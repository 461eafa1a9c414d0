#include "zero3/weight_files.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapline/safetensors.hpp"
#include "swapper/optimizer/together.hpp"

namespace swapline::zero3 {
namespace {

std::string scale_name(const std::string& name) { return name + "_scale"; }

std::uint64_t file_memory(const Rank& rank) {
  return std::min<std::uint64_t>(rank.options.swapper.memory, 32_MiB);
}

/// The name under which the file has this parameter.
std::string find_in(const SafetensorsReader& file, const std::filesystem::path& path,
                    const Member& member, DType dtype) {
  std::vector<std::string> names = member.aliases;
  names.insert(names.begin(), member.spec->name);
  const auto found =
      std::ranges::find_if(names, [&](const std::string& name) { return file.contains(name); });
  const auto refuse = [&](const std::string& problem) {
    throw file_error(ErrorCode::layout_mismatch, path, problem).concerning(member.spec->name);
  };
  if (found == names.end()) refuse("has no tensor of this name");
  const TensorInfo info = file.info(*found);
  // Beside a wider weight, such a name is just another parameter's.
  const bool is_scaled = bits_of(info.dtype) <= 8 && file.contains(scale_name(*found));
  if (bits_of(info.dtype) <= 8 && file.contains(*found + "_scale_inv"))
    refuse("scales it by blocks, which the driver cannot apply");
  if (info.shape != member.spec->shape ||
      (dtype != info.dtype && (is_scaled || dtype == DType::f8_e4m3))) {
    refuse(fmt::format("has it as {}{}, but the model as {}", is_scaled ? "a scaled " : "",
                       describe(info.dtype, info.shape), describe(dtype, member.spec->shape)));
  }
  if (is_scaled &&
      (dtype != DType::f8_e4m3 || count_of(file.info(scale_name(*found)).shape) != 1)) {
    refuse("scales it, and the driver takes only one scale for a whole f8_e4m3 weight");
  }
  return *found;
}

float scale_in(SafetensorsReader& file, const std::string& name) {
  float scale = 1;
  if (file.contains(scale_name(name)))
    file.read_range(scale_name(name), 0, view_of({&scale, 1})).wait();
  return scale;
}

std::vector<TensorSpec> specs_of(const Plan& plan) {
  std::vector<TensorSpec> specs;
  for (const Partition& partition : plan.partitions) {
    for (const Member& member : partition.members) {
      specs.push_back({member.spec->name, partition.dtype, member.spec->shape, member.aliases});
      if (partition.dtype == DType::f8_e4m3)
        specs.push_back({scale_name(member.spec->name), DType::f32, {}});
    }
  }
  return specs;
}

void write_layer(SafetensorsWriter& writer, const Plan& plan, std::size_t layer,
                 const Gatherer::Gathered& gathered) {
  const Usage& usage = plan.layers[layer];
  for (std::size_t index = 0; index < usage.parameters.size(); ++index) {
    const Partition& partition =
        plan.partitions[usage.partitions[usage.parameters[index].partition]];
    if (partition.first_layer != layer) continue;
    const std::string& name = plan.member(layer, usage.parameters[index]).spec->name;
    writer.write(name, gathered.weights[index]);
    if (partition.dtype == DType::f8_e4m3)
      writer.write(scale_name(name), {&gathered.scales[index], DType::f32, {}});
  }
}

}  // namespace

void load_weights(Rank& rank, const std::filesystem::path& path) {
  SafetensorsReader file(path, {file_memory(rank), rank.options.swapper.io});
  std::vector<std::string> names;
  for (const Partition& partition : rank.plan.partitions) {
    for (const Member& member : partition.members)
      names.push_back(find_in(file, path, member, partition.dtype));
  }
  auto name = names.begin();
  for (std::size_t index = 0; index < rank.shards.size(); ++index) {
    const Partition& partition = rank.plan.partitions[index];
    for (const Member& member : partition.members) {
      rank.shards[index].fill(member, [&](std::uint64_t first, const TensorView& out) {
        file.read_range(*name, first, out).wait();
      });
      if (partition.dtype == DType::f8_e4m3)
        rank.swapper.set_scale(member.spec->name, scale_in(file, *name));
      ++name;
    }
  }
}

void export_weights(Rank& rank, Gatherer& gatherer, const std::filesystem::path& out,
                    std::uint64_t shard_size) {
  std::optional<SafetensorsWriter> writer;
  // The others learn of each failure, rather than wait for rank 0 in the next gather.
  const auto on_first_rank = [&](const std::function<void()>& action) {
    optimizer::together([&](const std::string& own) { return rank.peers.exchange(own); },
                        [&] {
                          if (rank.peers.rank() == 0) action();
                        });
  };
  on_first_rank([&] {
    writer.emplace(out, specs_of(rank.plan),
                   SaveOptions{shard_size, {}, file_memory(rank), rank.options.swapper.io});
  });
  for (std::size_t layer = 0; layer < rank.plan.layers.size(); ++layer) {
    gatherer.gather(layer, 0);
    on_first_rank([&] { write_layer(*writer, rank.plan, layer, gatherer.in(0)); });
  }
  on_first_rank([&] { writer->finish(); });
}

}  // namespace swapline::zero3
