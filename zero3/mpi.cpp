#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <thread>

#include "aio/fail.hpp"
#include "swapline/collectives.hpp"

namespace swapline::zero3 {
namespace {

using namespace std::chrono_literals;

// MPI counts in ints, so parts are counted in units of this many bytes.
constexpr int unit_bytes = 16;

void require(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail(ErrorCode::io, "{} failed: {}", call, reason.data());
}

int checked_count(std::uint64_t count) {
  if (count > INT_MAX) fail(ErrorCode::invalid_argument, "a message is too large for MPI");
  return static_cast<int>(count);
}

/// Open MPI, MPICH and Slurm each set one of these.
bool was_launched() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// MPI itself, if this library has to start it.
class Session {
 public:
  Session() {
    int level = 0;
    require(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Finalising waits for all ranks. One that is failing just leaves, so that the launcher ends the
  /// job.
  ~Session() {
    if (std::uncaught_exceptions() == 0) MPI_Finalize();
  }
};

class MpiRanks final : public Collectives {
 public:
  explicit MpiRanks(bool is_initialised) {
    if (!is_initialised) session_.emplace();
    int level = 0;
    require(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level < MPI_THREAD_SERIALIZED) {
      fail(ErrorCode::unavailable,
           "the driver needs MPI_Init_thread with MPI_THREAD_SERIALIZED or more");
    }
    require(MPI_Comm_dup(MPI_COMM_WORLD, &world_), "MPI_Comm_dup");
    require(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    require(MPI_Comm_rank(world_, &rank_), "MPI_Comm_rank");
    require(MPI_Comm_size(world_, &count_), "MPI_Comm_size");
    require(MPI_Type_contiguous(unit_bytes, MPI_BYTE, &unit_), "MPI_Type_contiguous");
    require(MPI_Type_commit(&unit_), "MPI_Type_commit");
  }

  ~MpiRanks() override {
    int is_finalised = 0;
    MPI_Finalized(&is_finalised);
    if (is_finalised != 0 || std::uncaught_exceptions() > 0) return;
    MPI_Type_free(&unit_);
    MPI_Comm_free(&world_);
  }

  unsigned rank() const override { return rank_; }
  unsigned count() const override { return count_; }
  Place place() const override { return Place::host(); }

  void all_gather(const TensorView& parts) override {
    meet();
    require(MPI_Allgather(MPI_IN_PLACE, 0, unit_, parts.data, units_of(parts), unit_, world_),
            "MPI_Allgather");
  }

  /// MPI has no 16-bit floats. Summing here also rounds once, and in a fixed order.
  void reduce_scatter(const TensorView& parts) override {
    received_.resize(std::max(received_.size(), parts.bytes()));
    meet();
    require(MPI_Alltoall(parts.data, units_of(parts), unit_, received_.data(), units_of(parts),
                         unit_, world_),
            "MPI_Alltoall");
    constexpr std::uint64_t block = 4096;
    const std::uint64_t each = parts.count() / count_;
    std::array<float, block> total{};
    std::array<float, block> term{};
    for (std::uint64_t at = 0; at < each; at += block) {
      const std::uint64_t size = std::min(block, each - at);
      const auto within = [&](void* all, int rank) {
        return TensorView{static_cast<std::byte*>(all) + bytes_of(parts.dtype, rank * each + at),
                          parts.dtype,
                          {size}};
      };
      for (int from = 0; from < count_; ++from) {
        convert(within(received_.data(), from), view_of({(from == 0 ? total : term).data(), size}));
        if (from > 0) std::ranges::transform(total, term, total.begin(), std::plus());
      }
      convert(view_of({total.data(), size}), within(parts.data, rank_));
    }
  }

  std::vector<std::string> exchange(const std::string& own) override {
    meet();
    const int size = checked_count(own.size());
    std::vector<int> sizes(count_);
    require(MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, world_), "MPI_Allgather");
    std::string all(checked_count(std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0})),
                    '\0');
    std::vector<int> starts(count_);
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    require(MPI_Allgatherv(own.data(), size, MPI_BYTE, all.data(), sizes.data(), starts.data(),
                           MPI_BYTE, world_),
            "MPI_Allgatherv");
    std::vector<std::string> messages;
    for (int from = 0; from < count_; ++from)
      messages.push_back(all.substr(starts[from], sizes[from]));
    return messages;
  }

 private:
  int units_of(const TensorView& parts) const {
    return checked_count(parts.bytes() / count_ / unit_bytes);
  }

  /// Waits for a late rank asleep. MPI's own waits spin, on a core that compute and I/O need.
  void meet() {
    MPI_Request request = MPI_REQUEST_NULL;
    require(MPI_Ibarrier(world_, &request), "MPI_Ibarrier");
    const auto patience = std::chrono::steady_clock::now() + 100us;
    for (int done = 0;;) {
      require(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0) return;
      if (std::chrono::steady_clock::now() > patience) std::this_thread::sleep_for(50us);
    }
  }

  std::optional<Session> session_;
  MPI_Comm world_ = MPI_COMM_NULL;
  MPI_Datatype unit_ = MPI_DATATYPE_NULL;
  int rank_ = 0;
  int count_ = 1;
  std::vector<std::byte> received_;
};

}  // namespace

std::shared_ptr<Collectives> mpi_ranks() {
  int is_initialised = 0;
  int is_finalised = 0;
  require(MPI_Initialized(&is_initialised), "MPI_Initialized");
  require(MPI_Finalized(&is_finalised), "MPI_Finalized");
  if (is_finalised != 0) {
    fail(ErrorCode::invalid_state,
         "MPI has ended and cannot start again; keep the first result of mpi_ranks");
  }
  if (is_initialised == 0 && !was_launched()) return single_rank();
  return std::make_shared<MpiRanks>(is_initialised != 0);
}

}  // namespace swapline::zero3
