#pragma once

#include <memory>
#include <string>
#include <vector>

#include "swapline/tensor.hpp"

namespace swapline::zero3 {

/// How the ranks of a job talk. Every rank makes the same calls in the same order, and each call
/// blocks until it is done. Any thread may call, but one at a time.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual unsigned rank() const = 0;
  virtual unsigned count() const = 0;
  /// Where the memory of the next two calls lies.
  virtual Place place() const = 0;

  // `parts` has one part for each rank, all of one size, which is a multiple of 16 elements.
  /// Sends this rank's part, and receives the others.
  virtual void all_gather(const TensorView& parts) = 0;
  /// Leaves in this rank's part its sum over all ranks, and anything in the others.
  virtual void reduce_scatter(const TensorView& parts) = 0;

  /// Given this rank's message, returns every rank's, in order.
  virtual std::vector<std::string> exchange(const std::string& own) = 0;
  /// The same bits on every rank.
  double sum(double own);
};

std::shared_ptr<Collectives> single_rank();

/// The ranks that mpirun or srun started, in host memory, or a single rank if neither did. It
/// initialises MPI unless the program has. Link swapline::mpi, from the component mpi.
std::shared_ptr<Collectives> mpi_ranks();

/// The same ranks as `host`, which carries their messages, with tensors on `gpu` through NCCL. Each
/// rank needs a GPU of its own. Collective. libnccl.so.2 is loaded now.
std::shared_ptr<Collectives> nccl_ranks(std::shared_ptr<Collectives> host, int gpu);

/// This rank's place among those on its machine, for choosing a GPU. Collective.
unsigned local_rank(Collectives& ranks);

}  // namespace swapline::zero3
