#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace train_lm {

struct Settings {
  std::filesystem::path text;
  std::filesystem::path held_out;
  std::filesystem::path load;
  std::filesystem::path export_to;
  std::vector<std::filesystem::path> directories;
  std::string parameters = "10M";
  std::string memory = "128MiB";
  std::string activation_memory = "8MiB";
  std::string shard_size = "5GB";
  std::string device = "host";
  std::string weights = "host";
  std::string optimizer = "nvme";
  std::string state = "exact";
  std::string steps = "20";
  std::size_t batch = 128;
  std::uint64_t evaluate_every = 100;
  std::uint64_t seed = 1;
  std::optional<double> lr;
  double clip = 1;
  bool overlap = true;
  bool resume = false;
  bool json = false;
};

/// Under mpirun, every rank calls this.
void train(const Settings& settings);

}  // namespace train_lm
