#include "aio/trace.hpp"

#include <fcntl.h>
#include <fmt/compile.h>
#include <pthread.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "aio/async/workers.hpp"
#include "aio/fail.hpp"
#include "aio/file.hpp"

namespace swapline::aio::trace {
namespace {

namespace fs = std::filesystem;

constexpr auto flush_interval = std::chrono::milliseconds(100);
constexpr std::size_t most_pending_bytes = 1_MiB;

std::string json_text(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Takes the first free name of trace.json, trace.1.json and so on, so that neither another rank's
/// trace nor an earlier run's is overwritten.
File create_numbered(fs::path path) {
  std::error_code unknown;  // Opening the file reports what matters.
  if (!path.has_filename() || fs::is_directory(path, unknown)) path /= "trace.json";
  fs::create_directories(path.parent_path(), unknown);
  for (unsigned number = 0;; ++number) {
    fs::path name = path;
    if (number > 0) name.replace_extension(fmt::format(".{}{}", number, path.extension().native()));
    try {
      return {name, O_WRONLY | O_CREAT | O_EXCL};
    } catch (const Error& error) {
      if (error.system_errno() != EEXIST)
        throw system_error(error.system_errno(), "create the trace", name);
    }
  }
}

/// A JSON array. Each write ends it, and the next one overwrites that ending, so a process that is
/// killed leaves a whole file, or at worst a torn last event, which Perfetto passes over.
class TraceFile {
 public:
  explicit TraceFile(const fs::path& path) : file_(create_numbered(path)) {
    utsname system{};
    ::uname(&system);
    pending_ = fmt::format(R"([{{"ph":"M","pid":{},"name":"process_name","args":{{"name":{}}}}})",
                           process_,
                           json_text(fmt::format("{} on {}", program_invocation_short_name,
                                                 std::string_view(system.nodename))));
    flush();
  }

  /// `rest` is the event after its process, its thread and its time.
  void add(std::string_view rest, std::chrono::nanoseconds time) {
    const pid_t thread = ::gettid();
    if (named_threads_.insert(thread).second) {
      std::array<char, 16> name{};
      pthread_getname_np(pthread_self(), name.data(), name.size());
      append(thread, time,
             fmt::format(R"("ph":"M","name":"thread_name","args":{{"name":{}}})",
                         json_text(name.data())));
    }
    append(thread, time, rest);
    if (pending_.size() >= most_pending_bytes) flush();
  }

  /// A trace that cannot be written ends there, and the run goes on.
  void flush() {
    if (pending_.empty()) return;
    constexpr std::string_view ending = "\n]\n";
    pending_ += ending;
    for (std::size_t done = 0; done < pending_.size() && error_ == 0;) {
      const ssize_t written = ::pwrite(file_.descriptor(), pending_.data() + done,
                                       pending_.size() - done, static_cast<off_t>(end_ + done));
      if (written < 0 && errno != EINTR) error_ = errno;
      done += std::max<ssize_t>(written, 0);
    }
    end_ += pending_.size() - ending.size();
    pending_.clear();
  }

  void pause() {
    flush();
    named_threads_.clear();
  }

  Capability capability() const {
    if (error_ == 0) return {"trace", true, file_.path()};
    return {"trace", false, system_error(error_, "write", file_.path()).what(),
            "trace to a drive that has room"};
  }

  unsigned sessions = 0;

 private:
  void append(pid_t thread, std::chrono::nanoseconds time, std::string_view rest) {
    fmt::format_to(std::back_inserter(pending_),
                   FMT_COMPILE(",\n{{\"pid\":{},\"tid\":{},\"ts\":{}.{:03},{}}}"), process_, thread,
                   time.count() / 1000, time.count() % 1000, rest);
  }

  File file_;
  pid_t process_ = ::getpid();
  std::string pending_;
  std::uint64_t end_ = 0;
  int error_ = 0;
  std::unordered_set<pid_t> named_threads_;
};

struct Recorder {
  std::mutex mutex;
  std::map<fs::path, TraceFile> files;  // They stay, so that a later session goes on in the same.
  unsigned sessions = 0;
  std::jthread flusher;  // Runs while there are sessions, so that even a hang shows in the file.
  std::condition_variable flusher_changed;
  std::atomic<std::uint64_t> spans = 0;

  void flush_regularly() {
    std::unique_lock lock(mutex);
    const auto is_dismissed = [this] { return flusher.get_id() != std::this_thread::get_id(); };
    while (!flusher_changed.wait_for(lock, flush_interval, is_dismissed)) {
      for (auto& [path, file] : files) file.flush();
    }
  }

  void add(std::string_view rest) {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    const std::lock_guard lock(mutex);
    for (auto& [path, file] : files) {
      if (file.sessions > 0) file.add(rest, time);
    }
  }
};

/// Never destroyed, since objects with static lifetime may outlive it. A forked child starts anew.
Recorder*& recorder() {
  static Recorder* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      is_on = false;
      recorder() = new Recorder;
    });
    return new Recorder;
  }();
  return current;
}

/// The format pairs a thread's events by nesting, and the others by their ID.
std::string describe(Track track, bool begins, const char* name, std::uint64_t number) {
  if (track == Track::thread)
    return fmt::format(FMT_COMPILE(R"("ph":"{}","name":"{}")"), begins ? 'B' : 'E', name);
  return fmt::format(FMT_COMPILE(R"("ph":"{}","name":"{}","cat":"io","id2":{{"local":"{:#x}"}})"),
                     begins ? 'b' : 'e', name, number);
}

}  // namespace

std::uint64_t record_begin(Track track, const char* name, std::string_view subject,
                           std::uint64_t bytes) noexcept try {
  const std::uint64_t number = ++recorder()->spans;
  std::string event = describe(track, true, name, number);
  if (!subject.empty() || bytes > 0) {
    event += R"(,"args":{)";
    if (!subject.empty()) event += R"("of":)" + json_text(subject) + ",";
    if (bytes > 0) event += fmt::format(FMT_COMPILE(R"("bytes":{},)"), bytes);
    event.back() = '}';
  }
  recorder()->add(event);
  return number;
} catch (const std::exception&) {
  return 0;  // Out of memory: the span goes unrecorded, and the run goes on.
}

void record_end(Track track, const char* name, std::uint64_t number) noexcept try {
  recorder()->add(describe(track, false, name, number));
} catch (const std::exception&) {
  return;  // It stays open in the trace.
}

Session::Session(const fs::path& path) : path_(path) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
  if (const char* set = std::getenv("SWAPLINE_TRACE"); path_.empty() && set != nullptr) path_ = set;
  if (path_.empty()) return;
  if (*path_.begin() == "~") {
    throw file_error(ErrorCode::invalid_argument, path_,
                     "begins with a ~ that no shell has expanded; write the trace's full path");
  }
  path_ = fs::absolute(path_).lexically_normal();
  Recorder& shared = *recorder();
  const std::lock_guard lock(shared.mutex);
  TraceFile& file = shared.files.try_emplace(path_, path_).first->second;
  if (shared.sessions == 0)
    shared.flusher = start_thread("swapline-trace", [&shared] { shared.flush_regularly(); });
  ++file.sessions;
  ++shared.sessions;
  is_on = true;
}

Session::~Session() {
  if (path_.empty()) return;
  Recorder& shared = *recorder();
  std::jthread dismissed;  // Joined once the lock is free.
  const std::lock_guard lock(shared.mutex);
  TraceFile& file = shared.files.find(path_)->second;
  --file.sessions == 0 ? file.pause() : file.flush();
  if (--shared.sessions > 0) return;
  is_on = false;
  dismissed = std::move(shared.flusher);
  shared.flusher_changed.notify_all();
}

std::optional<Capability> Session::capability() const {
  if (path_.empty()) return std::nullopt;
  const std::lock_guard lock(recorder()->mutex);
  return recorder()->files.at(path_).capability();
}

}  // namespace swapline::aio::trace
