#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "swapline/io.hpp"

namespace swapline::cli {

using Paths = std::vector<std::filesystem::path>;

struct BenchStepOptions {
  Paths directories;
  std::uint64_t parameters = 200'000'000;
  std::uint64_t memory = default_memory;
  std::uint64_t steps = 6;
  std::uint64_t tensors = 0;                 // 0: as many as it takes to keep each to 16M elements.
  std::vector<std::uint64_t> tensor_counts;  // If given, these are the model.
  std::string rule = "adamw";
  std::string state = "exact";
  std::string dtype = "bf16";
  std::string gradient_dtype;
  std::string device = "host";
  IoOptions io;
  bool durable = false;
  bool unchecked = false;
  bool json = false;
};

struct BenchIoOptions {
  Paths directories;
  std::uint64_t size = 1_GiB;
  std::uint64_t memory = default_memory;
  std::vector<std::uint64_t> tensor_sizes = {64_MiB};
  std::vector<unsigned> depths = {IoOptions().queue_depth};
  std::vector<std::string> backends = {"auto"};
  std::vector<std::string> modes = {"write", "read", "mixed"};
  std::string device = "host";
  bool unaligned = false;
  std::filesystem::path trace;
  bool json = false;
  bool csv = false;
};

/// A store, as the command line names it.
struct StoreArguments {
  std::filesystem::path path;
  Paths other_drives;
  std::optional<std::string> checkpoint;
  std::string raw_type;
};

/// What every command on a store takes.
struct StoreCommand {
  StoreArguments store;
  std::vector<std::string> filters;
  std::uint64_t memory = 64_MiB;
  bool json = false;
};

struct InspectOptions : StoreCommand {
  std::optional<std::string> id;
  std::vector<std::string> positions;
  unsigned bins = 12;
  bool statistics = false;
  bool non_finite = false;
};

struct DiffOptions : StoreCommand {
  StoreArguments second;
  std::vector<std::string> fields;
  std::optional<double> tolerance;
};

struct ExportOptions : StoreCommand {
  std::filesystem::path out;
  std::string dtype;
  std::optional<std::uint64_t> shard_size;
  bool state = false;
};

struct CheckpointsOptions : StoreCommand {
  std::optional<std::string> roll_back;
  std::optional<std::string> remove;
  std::optional<std::filesystem::path> copy_to;
};

enum class Exit { fine = 0, found = 1, could_not_run = 2 };

struct DoctorOptions {
  std::filesystem::path directory;
  std::uint64_t memory = default_memory;
  bool json = false;
};

void bench_step(BenchStepOptions options);
void bench_io(const BenchIoOptions& options);
void doctor(const DoctorOptions& options);
Exit inspect_store(const InspectOptions& options);
Exit verify(const StoreCommand& options);
Exit diff(const DiffOptions& options);
Exit export_store(const ExportOptions& options);
Exit checkpoints(const CheckpointsOptions& options);

}  // namespace swapline::cli
