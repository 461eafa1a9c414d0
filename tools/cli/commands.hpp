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

struct InspectOptions {
  std::filesystem::path store;
  Paths other_drives;
  std::optional<std::string> id;
  bool json = false;
};

struct DoctorOptions {
  std::filesystem::path directory;
  std::uint64_t memory = default_memory;
  bool json = false;
};

void bench_step(BenchStepOptions options);
void bench_io(const BenchIoOptions& options);
void inspect(const InspectOptions& options);
void doctor(const DoctorOptions& options);

}  // namespace swapline::cli
