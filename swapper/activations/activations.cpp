#include "swapline/activations.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <ranges>
#include <set>

#include "aio/fail.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline {
namespace {

constexpr std::uint64_t largest_staging = 16_MiB;

SwapId id_of(std::uint64_t serial) { return fmt::format("activation {}", serial); }

/// An activation's bytes in the pool, valid once `filled` has ended well.
struct Resident {
  aio::Lease memory;
  std::shared_ptr<aio::Operation> filled = std::make_shared<aio::Operation>();
};

aio::Task copy_resident(aio::Workers& workers, Direction direction,
                        std::shared_ptr<Resident> resident, std::vector<aio::Slice> slices) {
  if (direction == Direction::read) co_await resident->filled->completion.resume_on(workers);
  std::vector<aio::Copy> copies;
  for (const aio::Slice& slice : slices) {
    std::byte* const kept = resident->memory.data() + slice.tag;
    copies.push_back(direction == Direction::read ? aio::Copy{slice.memory, kept, slice.size}
                                                  : aio::Copy{kept, slice.memory, slice.size});
  }
  co_await aio::copy_in_parallel(workers, std::move(copies));
}

}  // namespace

class ActivationOffload::Impl {
 public:
  explicit Impl(const ActivationOptions& options)
      : store_(
            {.paths = options.paths, .memory = options.memory, .durable = false, .io = options.io},
            std::clamp<std::uint64_t>(options.memory / 8, minimum_memory / 2, largest_staging)),
        engine_(store_.volume.engine) {
    engine_.add_evictor([this](std::size_t) {
      while (spill_oldest()) reap_spills(true);
    });
  }

  std::uint64_t save(const ConstTensorView& tensor, Transfer& copied) {
    store_.check();
    const std::lock_guard lock(mutex_);
    const std::uint64_t bytes = tensor.bytes();
    engine_.admit(tensor.place, tensor.data, bytes);
    const std::uint64_t serial = next_serial_++;
    Item item{tensor.dtype, tensor.shape};
    if (aio::Lease memory = make_room(bytes)) {
      item.resident = std::make_shared<Resident>(Resident{std::move(memory)});
      spill_ahead(bytes);
      copied = move(Direction::write, item.resident, tensor);
      spillable_.insert(serial);
    } else {
      const PutItem direct{id_of(serial), tensor};
      copied = store_.put({&direct, 1});
      unrequested_.insert(serial);
    }
    items_.emplace(serial, std::move(item));
    live_bytes_ += bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    return serial;
  }

  Transfer load(std::uint64_t serial, const TensorView& out) {
    store_.check();
    const std::lock_guard lock(mutex_);
    const Item& item = items_.at(serial);
    if (out.dtype != item.dtype || out.shape != item.shape) {
      fail(ErrorCode::invalid_argument, "the activation is {}, but the destination is {}",
           describe(item.dtype, item.shape), describe(out.dtype, out.shape));
    }
    engine_.admit(out.place, out.data, out.bytes());
    reap_spills(false);
    // Those still being written are wanted before any that is on disk, so they stay in memory.
    for (Spill& spill : spills_) spill.called_off = true;
    const GetItem from_disk{id_of(serial), out};
    resident_hits_ += item.resident ? 1 : 0;
    Transfer transfer =
        item.resident ? move(Direction::read, item.resident, out) : store_.get({&from_disk, 1});
    unrequested_.erase(serial);
    prefetch_before(serial);
    return transfer;
  }

  void drop(std::uint64_t serial) {
    if (!engine_.home.is_current()) return;
    const std::lock_guard lock(mutex_);
    const Item& item = items_.at(serial);
    live_bytes_ -= bytes_of(item.dtype, count_of(item.shape));
    items_.erase(serial);
    spillable_.erase(serial);
    unrequested_.erase(serial);
    if (store_.catalog.contains(id_of(serial).text())) store_.erase(id_of(serial));
    store_.prefetcher.advance();
    if (items_.empty()) overflows_ = std::exchange(peak_bytes_, 0) > engine_.pool.holding_size();
  }

  Stats stats() const {
    Stats stats = store_.stats();
    stats.cache_hits += resident_hits_;
    return stats;
  }

 private:
  struct Item {
    DType dtype;
    Shape shape;
    std::shared_ptr<Resident> resident{};
  };

  struct Spill {
    std::uint64_t serial;
    std::uint64_t bytes;
    Transfer written;
    bool called_off = false;
  };

  Transfer move(Direction direction, const std::shared_ptr<Resident>& resident,
                const ConstTensorView& view) {
    aio::Movement movement{direction};
    movement.add_whole(view.place, view.data, view.bytes(), 0);
    movement.step = [this, direction, resident](std::vector<aio::Slice> slices) {
      return copy_resident(engine_.workers, direction, resident, std::move(slices));
    };
    if (direction == Direction::write) return engine_.start(std::move(movement), resident->filled);
    return engine_.start(std::move(movement));
  }

  aio::Lease make_room(std::uint64_t bytes) {
    if (bytes == 0 || bytes > engine_.pool.holding_size()) return {};
    reap_spills(false);
    while (true) {
      if (aio::Lease memory = engine_.pool.hold(bytes)) return memory;
      overflows_ = true;
      if (spills_.empty() && !spill_oldest()) return {};
      reap_spills(true);
    }
  }

  /// Once the pool is known to overflow, writes start early, so that the next save finds room.
  void spill_ahead(std::uint64_t bytes) {
    const std::uint64_t wanted = std::max(bytes, engine_.pool.holding_size() / 4);
    while (overflows_ && engine_.pool.holding_free() + spilling_bytes_ < wanted && spill_oldest()) {
    }
  }

  bool spill_oldest() {
    if (spillable_.empty()) return false;
    const std::uint64_t serial = spillable_.extract(spillable_.begin()).value();
    const Item& item = items_.at(serial);
    Transfer(item.resident->filled).wait();
    const PutItem put{id_of(serial), {item.resident->memory.data(), item.dtype, item.shape}};
    spills_.push_back({serial, item.resident->memory.size(), store_.put({&put, 1}, item.resident)});
    spilling_bytes_ += spills_.back().bytes;
    return true;
  }

  /// An activation gives up its memory only once it is on disk, so a failed write loses nothing.
  void reap_spills(bool wait_for_one) {
    while (!spills_.empty() &&
           (std::exchange(wait_for_one, false) || spills_.front().written.done())) {
      const Spill spill = std::move(spills_.front());
      spills_.pop_front();
      spilling_bytes_ -= spill.bytes;
      const auto item = items_.find(spill.serial);
      if (item != items_.end()) spillable_.insert(spill.serial);
      spill.written.wait();
      if (item == items_.end() || spill.called_off) continue;
      item->second.resident.reset();
      unrequested_.insert(spillable_.extract(spill.serial));
    }
  }

  void prefetch_before(std::uint64_t serial) {
    const auto older =
        std::ranges::subrange(unrequested_.begin(), unrequested_.lower_bound(serial));
    for (auto next = older.end(); next != older.begin();) {
      const std::string id = id_of(*--next).text();
      if (store_.catalog.contains(id)) store_.prefetcher.request(store_.catalog.find(id));
    }
    unrequested_.erase(older.begin(), older.end());
  }

  store::TensorStore store_;
  aio::Engine& engine_;
  std::mutex mutex_;
  std::uint64_t next_serial_ = 0;
  std::map<std::uint64_t, Item> items_;
  std::set<std::uint64_t> spillable_;    // In memory, and not being written.
  std::set<std::uint64_t> unrequested_;  // On disk, and not yet prefetched.
  std::deque<Spill> spills_;
  std::uint64_t spilling_bytes_ = 0;
  std::uint64_t live_bytes_ = 0;
  std::uint64_t peak_bytes_ = 0;
  bool overflows_ = false;
  std::atomic<std::uint64_t> resident_hits_ = 0;
};

struct SavedActivation::Ticket {
  Ticket(std::shared_ptr<ActivationOffload::Impl> saver, std::uint64_t number)
      : owner(std::move(saver)), serial(number) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() { owner->drop(serial); }

  std::shared_ptr<ActivationOffload::Impl> owner;
  std::uint64_t serial;
};

ActivationOffload::ActivationOffload(const ActivationOptions& options)
    : impl_(aio::make_process_bound<Impl>(options)) {}

SavedActivation ActivationOffload::save(const ConstTensorView& tensor) {
  Transfer copied;
  SavedActivation saved = save(tensor, copied);
  copied.order_before(tensor.place.stream);
  copied.detach();
  return saved;
}

SavedActivation ActivationOffload::save(const ConstTensorView& tensor, Transfer& copied) {
  return {tensor.dtype, tensor.shape, tensor.place,
          std::make_shared<SavedActivation::Ticket>(impl_, impl_->save(tensor, copied))};
}

Transfer ActivationOffload::load(const SavedActivation& saved, const TensorView& out) {
  if (!saved.ticket || saved.ticket->owner != impl_) {
    fail(ErrorCode::unknown_id, "this activation was not saved here");
  }
  return impl_->load(saved.ticket->serial, out);
}

Stats ActivationOffload::stats() const { return impl_->stats(); }

}  // namespace swapline
