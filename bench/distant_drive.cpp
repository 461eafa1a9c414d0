// A drive with a set rate and latency, as behind a network. It is a FUSE file in memory, to be put
// under a loop device, so that any program can be timed on it. See race_latency.py.

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <span>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Settings {
  std::string file;
  std::size_t size = 0;
  double bytes_per_second = 0;
  double latency_seconds = 0;
};

/// Reads and writes share one channel. A request then takes half of the latency for certain, and
/// the other half on average, so requests end out of order.
class Drive {
 public:
  explicit Drive(const Settings& settings)
      : settings_(settings),
        bytes_(settings.size),
        random_(settings.size),
        thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  static Drive& of(fuse_req_t request) { return *static_cast<Drive*>(fuse_req_userdata(request)); }

  std::span<char> bytes() { return bytes_; }

  void answer_in_time(std::size_t size, std::function<void()> answer) {
    const std::lock_guard lock(mutex_);
    channel_free_ = std::max(channel_free_, Clock::now()) +
                    ticks(static_cast<double>(size) / settings_.bytes_per_second);
    const double luck = std::exponential_distribution()(random_);
    due_.emplace(channel_free_ + ticks(settings_.latency_seconds * (1 + luck) / 2),
                 std::move(answer));
    changed_.notify_one();
  }

 private:
  static Clock::duration ticks(double seconds) {
    return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !due_.empty(); })) {
      if (const Clock::time_point first = due_.begin()->first; first > Clock::now()) {
        changed_.wait_until(lock, first);
        continue;
      }
      const auto next = due_.extract(due_.begin());
      lock.unlock();
      next.mapped()();
      lock.lock();
    }
  }

  Settings settings_;
  std::vector<char> bytes_;
  std::mt19937_64 random_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Clock::time_point channel_free_;
  std::multimap<Clock::time_point, std::function<void()>> due_;
  std::jthread thread_;
};

fuse_lowlevel_ops operations() {
  fuse_lowlevel_ops result{};
  result.init = [](void*, fuse_conn_info* connection) {
    connection->max_background = connection->congestion_threshold = 4096;
  };
  result.getattr = [](fuse_req_t request, fuse_ino_t, fuse_file_info*) {
    struct stat status{};
    status.st_mode = S_IFREG | S_IRUSR | S_IWUSR;
    status.st_nlink = 1;
    status.st_size = std::ssize(Drive::of(request).bytes());
    fuse_reply_attr(request, &status, 1e9);
  };
  result.read = [](fuse_req_t request, fuse_ino_t, std::size_t size, off_t at, fuse_file_info*) {
    Drive& drive = Drive::of(request);
    const std::span part = drive.bytes().subspan(at, size);
    drive.answer_in_time(size, [=] { fuse_reply_buf(request, part.data(), part.size()); });
  };
  result.write = [](fuse_req_t request, fuse_ino_t, const char* data, std::size_t size, off_t at,
                    fuse_file_info*) {
    Drive& drive = Drive::of(request);
    std::copy_n(data, size, drive.bytes().begin() + at);
    drive.answer_in_time(size, [=] { fuse_reply_write(request, size); });
  };
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Serves a drive with a set rate and latency, until it is unmounted");
  app.add_option("file", settings.file, "An empty file to mount it on")->required();
  app.add_option("--size", settings.size, "Bytes")->required();
  app.add_option("--rate", settings.bytes_per_second, "Bytes a second")->required();
  app.add_option("--latency", settings.latency_seconds, "Seconds")->required();
  CLI11_PARSE(app, argc, argv);

  Drive drive(settings);
  const fuse_lowlevel_ops handlers = operations();
  fuse_args arguments{1, argv, 0};
  const std::unique_ptr<fuse_session, void (*)(fuse_session*)> session(
      fuse_session_new(&arguments, &handlers, sizeof handlers, &drive), fuse_session_destroy);
  if (!session || fuse_session_mount(session.get(), settings.file.c_str()) != 0) return 1;
  std::cout << "mounted\n" << std::flush;
  return fuse_session_loop(session.get());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
