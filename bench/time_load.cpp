// Loads a checkpoint to the host once, and prints the time as JSON, for race_load.py.
#include <fmt/core.h>

#include <chrono>

#include "swapline/safetensors.hpp"

int main(int count, char** arguments) try {
  if (count != 2) throw std::invalid_argument("usage: time_load CHECKPOINT");
  std::vector<swapline::HostTensor> tensors;
  const auto start = std::chrono::steady_clock::now();
  {
    swapline::SafetensorsReader reader(arguments[1]);
    std::vector<swapline::LoadItem> items;
    for (const std::string& name : reader.names()) items.push_back({name});
    tensors = reader.load(items);
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  fmt::print("{{\"seconds\": {}}}\n", taken.count());
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
