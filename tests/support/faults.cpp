#include "tests/support/faults.hpp"

#include <sys/eventfd.h>

#include <map>
#include <utility>

namespace swapline::testing {

class Faults::Backend final : public aio::Backend {
 public:
  Backend(Faults& faults, std::unique_ptr<aio::Backend> real)
      : faults_(faults), real_(std::move(real)) {}

  void submit(std::span<aio::Request* const> requests) override {
    std::vector<aio::Request*> passed;
    for (aio::Request* request : requests) {
      const std::lock_guard lock(faults_.mutex_);
      sizes_[request] = request->size;
      const auto result = faults_.on_request_ ? faults_.on_request_(*request) : std::nullopt;
      request->result = result.value_or(0);
      (result ? answered_ : passed).push_back(request);
    }
    if (!passed.empty()) real_->submit(passed);
  }

  void reap(std::vector<aio::Request*>& finished) override {
    if (faults_.silent_) return;
    std::vector<aio::Request*> ended = std::exchange(answered_, {});
    real_->reap(ended);
    for (aio::Request* request : ended) {
      request->size = sizes_.extract(request).mapped();
      finished.push_back(request);
    }
  }

  void perform(aio::Request& request) override {
    aio::Request passed = request;
    std::unique_lock lock(faults_.mutex_);
    const auto result = faults_.on_request_ ? faults_.on_request_(passed) : std::nullopt;
    lock.unlock();
    if (!result) real_->perform(passed);
    request.result = result.value_or(passed.result);
  }

  int sync(const aio::File& file) override {
    return unless_failed("sync", file.path(), [&] { return real_->sync(file); });
  }
  int reserve(const aio::File& file, std::uint64_t offset, std::uint64_t size) override {
    return unless_failed("reserve", file.path(),
                         [&] { return real_->reserve(file, offset, size); });
  }
  int rename(const std::filesystem::path& from, const std::filesystem::path& to) override {
    return unless_failed("rename", to, [&] { return real_->rename(from, to); });
  }
  int remove(const std::filesystem::path& path) override {
    return unless_failed("remove", path, [&] { return real_->remove(path); });
  }
  void attach(const aio::File& file) override { real_->attach(file); }
  void detach(const aio::File& file) override { real_->detach(file); }

 private:
  int unless_failed(const std::string& verb, const std::filesystem::path& path,
                    const std::function<int()>& call) {
    std::unique_lock lock(faults_.mutex_);
    const std::string& name = faults_.calls_.emplace_back(verb + " " + path.filename().native());
    const int error = faults_.on_call_ ? faults_.on_call_(name) : 0;
    lock.unlock();
    return error != 0 ? error : call();
  }

  Faults& faults_;
  std::unique_ptr<aio::Backend> real_;
  std::vector<aio::Request*> answered_;
  std::map<aio::Request*, std::size_t> sizes_;
};

IoOptions Faults::options(IoOptions base) {
  auto seams = std::make_shared<aio::Seams>(base.seams ? *base.seams : aio::Seams{});
  seams->wrap_backend = [this](std::unique_ptr<aio::Backend> real, const aio::BackendSetup& setup) {
    const std::lock_guard lock(mutex_);
    doorbell_ = setup.doorbell;
    return std::make_unique<Backend>(*this, std::move(real));
  };
  base.seams = seams;
  return base;
}

void Faults::on_request(OnRequest hook) {
  const std::lock_guard lock(mutex_);
  on_request_ = std::move(hook);
}

void Faults::on_call(OnCall hook) {
  const std::lock_guard lock(mutex_);
  on_call_ = std::move(hook);
}

void Faults::fail_data(Direction direction, int error, int spared) {
  on_request([=](aio::Request& request) mutable -> std::optional<std::int64_t> {
    const bool concerned =
        request.direction == direction && request.file->path().filename() == "swapline.data";
    if (concerned && spared-- <= 0) return -error;
    return std::nullopt;
  });
}

void Faults::fail_calls(std::string prefix, int error) {
  on_call([prefix = std::move(prefix), error](const std::string& call) {
    return call.starts_with(prefix) ? error : 0;
  });
}

void Faults::heal() {
  on_request(nullptr);
  on_call(nullptr);
}

void Faults::answer() {
  const std::lock_guard lock(mutex_);
  silent_ = false;
  eventfd_write(doorbell_, 1);
}

std::vector<std::string> Faults::take_calls() {
  const std::lock_guard lock(mutex_);
  return std::exchange(calls_, {});
}

}  // namespace swapline::testing
