#include "tests/golden/specimens.hpp"

#include <fmt/core.h>

#include <array>
#include <map>

#include "swapper/store/checksum.hpp"
#include "tests/optimizer/reference.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::golden {
namespace {

using namespace swapline::testing;

template <class T>
std::string line(std::string_view id, std::string_view what, const std::vector<T>& values) {
  return fmt::format("{} {} {:016x}\n", id, what,
                     store::checksum_of(values.data(), values.size() * sizeof(T)));
}

std::string describe_tensors(Tensors& tensors) {
  std::string text;
  for (const SwapId& id : tensors.ids()) {
    const TensorInfo info = tensors.info(id);
    text += line(in_quotes(id.text()), describe(info.dtype, info.shape), get(tensors, id));
  }
  return text;
}

/// A swapper, and the application's side of it.
class Job {
 public:
  Job(const SwapperOptions& options, const Rule& rule, Visit visit)
      : swapper(options, rule),
        visit_(visit),
        seed_(options.ranks ? options.ranks->rank << 10 : 0) {}

  /// Only a new store's weights have values, so that the others' must come from the disk.
  TensorView weights(const std::string& id, DType dtype, const Shape& shape,
                     std::optional<DType> gradient = {}) {
    const std::size_t count = count_of(shape);
    Parameter& parameter = parameters_[id] = {
        visit_ == Visit::create ? values(count, dtype) : Bytes(bytes_of(dtype, count)),
        gradient.value_or(dtype)};
    return {parameter.weights.data(), dtype, shape};
  }

  void declare(const std::string& id, DType dtype, const Shape& shape) {
    weights(id, dtype, shape);
    parameters_[id].stored = true;
    swapper.declare(id, dtype, shape);
  }

  /// Checkpoints at every step make even cached tiles keep their logs.
  void train(int steps) {
    for (auto& [id, parameter] : parameters_) {
      if (parameter.stored) swapper.write_weights(id, view(id));
    }
    for (int step = 1; step <= steps; ++step) {
      for (const auto& [id, parameter] : parameters_) {
        if (id == "sometimes idle" && step == steps - 1) continue;
        const std::size_t count = swapper.info(id).count;
        const Bytes gradient = values(count, parameter.gradient);
        swapper.accumulate_gradient(id, {gradient.data(), parameter.gradient, {count}});
      }
      swapper.step({.max_grad_norm = 1});
      if (step == steps && parameters_.contains("edited")) parameters_["edited"].weights[0] ^= 1U;
      swapper.checkpoint({.extra = extra}).wait();
    }
  }

  std::string describe() {
    std::string text = fmt::format("step {}, loss scale {}, extra {}\n", swapper.steps_done(),
                                   swapper.loss_scale(), in_quotes(extra));
    for (auto& [id, parameter] : parameters_) {
      const SwapInfo info = swapper.info(id);
      if (parameter.stored) swapper.read_weights(id, view(id)).wait();
      text += fmt::format("{} steps {}, scale {}\n", in_quotes(id), info.steps, info.scale);
      text += line(in_quotes(id), "weights", parameter.weights);
      for (const std::string& field : info.fields)
        text += line(in_quotes(id), field, state_of(swapper, id, field));
    }
    return text + describe_tensors(swapper.tensors());
  }

  OptimizerSwapper swapper;
  std::string extra;

 private:
  struct Parameter {
    Bytes weights;
    DType gradient;
    bool stored = false;
  };

  Bytes values(std::size_t count, DType dtype) {
    return narrowed(random_floats(count, ++seed_), dtype);
  }

  TensorView view(const std::string& id) {
    const SwapInfo info = swapper.info(id);
    return {parameters_[id].weights.data(), info.dtype, info.shape};
  }

  Visit visit_;
  std::uint64_t seed_;
  std::map<std::string, Parameter> parameters_;
};

using Register = std::function<void(Job&)>;

std::string visit_job(SwapperOptions options, const Rule& rule, const Register& add, Visit visit) {
  options.memory = 16_MiB;
  options.durable = true;
  options.log_length = 4;
  Job job(options, rule, visit);
  add(job);
  const std::optional<Resumed> resumed = job.swapper.resume();
  job.extra = visit == Visit::create ? "data position 4096" : resumed.value().extra;
  if (visit == Visit::create) {
    put(job.swapper.tensors(), "note", random_bytes(77, 1));
    job.train(7);
  }
  if (visit == Visit::save_again) job.swapper.checkpoint({.extra = job.extra}).wait();
  return job.describe();
}

void add_one_tile(Job& job) {
  job.swapper.add("matrix", job.weights("matrix", DType::bf16, {9, 11}));
  job.swapper.add("sometimes idle", job.weights("sometimes idle", DType::bf16, {37}));
}

void add_every_type(Job& job) {
  const TensorView tied = job.weights("f16", DType::f16, {50}, DType::f32);
  job.swapper.add("f16", tied, {.gradient_type = DType::f32});
  job.swapper.add("tied to f16", tied, {.gradient_type = DType::f32});
  job.swapper.add(job.weights("group0/param2", DType::f32, {}));
  job.swapper.add("f8", job.weights("f8", DType::f8_e4m3, {6, 10}, DType::bf16), {.scale = 0.01F});
  job.swapper.add("edited", job.weights("edited", DType::bf16, {20}));
  job.declare("stored", DType::bf16, {3, 7});
}

void add_partition(Job& job, unsigned rank) {
  const std::vector<FlatMember> members = {
      {job.weights("matrix", DType::bf16, {60}), "matrix", Shape{10, 12}, 60UL * rank},
      {job.weights("bias", DType::bf16, {5}), "bias", Shape{10}, 5UL * rank}};
  job.swapper.add_flat_partition(0, members, rank);
}

void add_slice(Job& job) {
  job.swapper.add("rows", job.weights("rows", DType::bf16, {3, 7}), {.slice = SliceOf{{9, 7}, 21}});
}

void add_two_groups(Job& job) {
  add_partition(job, 0);
  const FlatMember unnamed{job.weights("group1/flat0/rank0/member0", DType::f16, {33})};
  job.swapper.add_flat_partition(job.swapper.add_group(Lion{}), {&unnamed, 1});
}

std::string visit_tensors(const fs::path& path, Visit visit) {
  Store store({.paths = {path}, .memory = minimum_memory});
  if (visit == Visit::create) {
    const Bytes bytes = random_bytes(1000, 2);
    std::vector<PutItem> batch;
    for (unsigned number = 0; number < dtype_count; ++number) {
      const auto dtype = static_cast<DType>(number);
      batch.push_back({std::string(name_of(dtype)), {&bytes[number], dtype, {2, 3, 4}}});
    }
    store.put(batch).wait();
    put(store, "empty", {});
    store.commit({.name = "first"});
    put(store, "a block and a byte", random_bytes(4097, 1));
    put(store, "../ü \"x\"\n", {1});
    store.commit({.extra = std::string("a\0b", 3)});
  }
  if (visit == Visit::save_again) store.commit({.extra = store.extra()});
  return fmt::format("oldest {}, extra {}\n", store.checkpoints().front().name,
                     in_quotes(store.extra())) +
         describe_tensors(store);
}

std::string visit_ranks(const fs::path& path, Visit visit) {
  std::array<std::string, 2> texts;
  run_as_ranks(2, [&](const Ranks& ranks) {
    const auto add = [&](Job& job) { add_partition(job, ranks.rank); };
    texts.at(ranks.rank) = visit_job({.paths = {path}, .ranks = ranks}, AdamW{}, add, visit);
  });
  return texts[0] + texts[1];
}

Specimen of_rule(const Rule& rule) {
  return {std::string(rule.kernel().name),
          [rule](const fs::path& path, Visit visit) {
            return visit_job({.paths = {path}}, rule, add_one_tile, visit);
          },
          true};
}

}  // namespace

std::vector<Specimen> specimens() {
  return {
      of_rule(AdamW{}),
      of_rule(AdamW{.amsgrad = true, .maximize = true}),
      of_rule(Adam{.weight_decay = 0.1}),
      of_rule(Adam{.weight_decay = 0.1, .amsgrad = true}),
      of_rule(Sgd{.lr = 0.1, .weight_decay = 0.1}),
      of_rule(Sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true}),
      of_rule(Adagrad{.lr_decay = 0.1, .weight_decay = 0.1, .initial_accumulator_value = 0.1}),
      of_rule(Lion{.lr = 0.01, .weight_decay = 0.1}),
      {"tensors", visit_tensors},
      {"types",
       [](const fs::path& path, Visit visit) {
         const LossScaling scaling{.initial = 8, .growth_interval = 3};
         return visit_job({.paths = {path}, .loss_scaling = scaling}, AdamW{}, add_every_type,
                          visit);
       }},
      {"flat-partitions",
       [](const fs::path& path, Visit visit) {
         return visit_job({.paths = {path}}, AdamW{}, add_two_groups, visit);
       }},
      {"two-drives",
       [](const fs::path& path, Visit visit) {
         return visit_job({.paths = {path / "a", path / "b"}}, AdamW{}, add_two_groups, visit);
       }},
      {"two-ranks", visit_ranks},
      {"compact",
       [](const fs::path& path, Visit visit) {
         return visit_job({.paths = {path}, .state = StateKind::compact}, AdamW{}, add_every_type,
                          visit);
       }},
      {"slice",
       [](const fs::path& path, Visit visit) {
         return visit_job({.paths = {path}}, AdamW{}, add_slice, visit);
       }},
  };
}

}  // namespace swapline::golden
