#pragma once

#include "tests/simulator/faulty_disk.hpp"

// Each of these throws if the store breaks a promise.
namespace swapline::simulator {

/// Several lives of one application on a faulty disk, and then an audit of every checkpoint.
void run_fault_schedule(std::uint64_t seed, Tally& tally);

/// Several lives of a job of one to three ranks, which must resume what all have acknowledged.
void run_rank_schedule(std::uint64_t seed, Tally& tally);

inline constexpr std::uint64_t kills_per_schedule = 5;

/// The same application in child processes, on the real disk and the real backends, under SIGKILL.
void run_kill_schedule(std::uint64_t seed, Tally& tally);

}  // namespace swapline::simulator
