// The engine under swapline.optim, which is its only user.

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include <algorithm>
#include <functional>
#include <mutex>

#include "aio/fail.hpp"
#include "python/binding/common.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::python {
namespace {

using Tensors = nb::typed<nb::list, nb::any>;
using Values = std::map<std::string, double>;
using RuleSpec = std::pair<std::string, Values>;
using Gather = std::function<std::vector<nb::bytes>(nb::bytes)>;
using RanksSpec = std::tuple<unsigned, unsigned, Gather>;
using SliceSpec =
    std::tuple<std::optional<std::string>, nb::object, std::string, Shape, std::uint64_t>;
using StateSpec = std::tuple<std::size_t, std::string, nb::object, std::uint64_t>;

Rule rule_from(const RuleSpec& spec) {
  const auto at = [&](const char* key) { return spec.second.at(key); };
  const bool maximize = at("maximize") != 0;
  if (spec.first == "adamw")
    return AdamW{at("lr"),           at("beta1"),        at("beta2"), at("eps"),
                 at("weight_decay"), at("amsgrad") != 0, maximize};
  if (spec.first == "adam")
    return Adam{at("lr"),           at("beta1"),        at("beta2"), at("eps"),
                at("weight_decay"), at("amsgrad") != 0, maximize};
  if (spec.first == "sgd")
    return Sgd{at("lr"),           at("momentum"),      at("dampening"),
               at("weight_decay"), at("nesterov") != 0, maximize};
  if (spec.first == "adagrad")
    return Adagrad{at("lr"),  at("lr_decay"), at("weight_decay"), at("initial_accumulator_value"),
                   at("eps"), maximize};
  if (spec.first == "lion")
    return Lion{at("lr"), at("beta1"), at("beta2"), at("weight_decay"), maximize};
  fail(ErrorCode::invalid_argument, "there is no rule {}", in_quotes(spec.first));
}

StateKind state_named(const std::string& name) {
  if (name == "exact") return StateKind::exact;
  if (name == "compact") return StateKind::compact;
  fail(ErrorCode::invalid_argument, "state must be 'exact' or 'compact', not {}", in_quotes(name));
}

std::optional<Ranks> ranks_from(const std::optional<RanksSpec>& spec) {
  if (!spec) return std::nullopt;
  return Ranks{std::get<0>(*spec), std::get<1>(*spec),
               [gather = std::get<2>(*spec)](const std::string& own) {
                 const nb::gil_scoped_acquire held;
                 std::vector<std::string> all;
                 for (const nb::bytes& message : gather(bytes_from(own)))
                   all.push_back(text_of(message));
                 return all;
               }};
}

/// Follows Python objects that have a `grad` and either are a tensor or have one as `data`. Their
/// memory is looked up afresh for each call, since torch may replace it at any time.
class Optimizer {
 public:
  Optimizer(const Paths& path, const Size& memory, bool durable, const std::string& state,
            unsigned keep, std::optional<unsigned> keep_named, const std::string& backend,
            const std::filesystem::path& trace, const RuleSpec& rule,
            const std::optional<RanksSpec>& ranks)
      : swapper_(without_gil([&, agreed = ranks_from(ranks)] {
          return OptimizerSwapper({.paths = listed(path),
                                   .memory = bytes_in(memory),
                                   .durable = durable,
                                   .keep = {keep, keep_named.value_or(Retention().named)},
                                   .ranks = agreed,
                                   .io = {.backend = backend, .trace = trace},
                                   .state = state_named(state)},
                                  rule_from(rule));
        })) {}

  /// Runs `action` alone on the swapper, with the GIL held.
  template <class Action>
  auto exclusively(Action action) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) without_gil([&] { lock.lock(); });
    return action(swapper_);
  }

  /// Runs `action` alone on the swapper and its current weights, without the GIL.
  template <class Action>
  auto on_weights(Action action) {
    return exclusively([&](OptimizerSwapper& swapper) {
      follow_weights();
      return without_gil([&] { return action(swapper); });
    });
  }

  std::size_t add(const std::optional<std::string>& id, nb::handle holder, std::size_t group,
                  const std::string& gradient_type,
                  const std::optional<std::pair<Shape, std::uint64_t>>& slice) {
    const TensorView view = weights_of(holder, id.value_or("a parameter")).view;
    ParameterOptions options{group, dtype_named(gradient_type)};
    if (slice) options.slice = {slice->first, slice->second};
    return exclusively([&](OptimizerSwapper& swapper) {
      return follow(id ? swapper.add(*id, view, options) : swapper.add(view, options), holder,
                    view);
    });
  }

  std::vector<std::size_t> add_slices(const std::vector<SliceSpec>& slices, std::size_t group,
                                      unsigned rank) {
    std::vector<FlatMember> members;
    for (const auto& [id, holder, gradient_type, shape, first] : slices) {
      members.push_back({weights_of(holder, id.value_or("a parameter")).view, id, shape, first,
                         dtype_named(gradient_type)});
    }
    return exclusively([&](OptimizerSwapper& swapper) {
      std::vector<std::size_t> added;
      for (const SwapInfo& member :
           swapper.info(swapper.add_flat_partition(group, members, rank)).members) {
        added.push_back(
            follow(member.id, std::get<1>(slices[added.size()]), members[added.size()].weights));
      }
      return added;
    });
  }

  /// Returns the step's result, and the tensors that had a gradient.
  std::tuple<bool, double, std::string, Tensors> step(
      const std::vector<RuleSpec>& rules, std::optional<double> max_grad_norm, double loss_scale,
      bool overlap, const std::function<double(double)>& sum_over_ranks) {
    const StepOptions options{.max_grad_norm = max_grad_norm,
                              .loss_scale = loss_scale,
                              .sum_over_ranks = sum_over_ranks,
                              .overlap = overlap};
    return exclusively([&](OptimizerSwapper& swapper) {
      set_rules(rules);
      nb::list lenders;
      try {
        follow_weights(&lenders);
        const StepResult result = without_gil([&] { return swapper.step(options); });
        step_is_open_ = false;
        if (!overlap) end_loans();
        return std::tuple(result.applied, result.grad_norm, result.non_finite_id,
                          Tensors(std::move(lenders)));
      } catch (...) {
        abandon_step();
        throw;
      }
    });
  }

  /// The first of a step brings the rules.
  void start_update(std::size_t index, const std::optional<std::vector<RuleSpec>>& rules) {
    exclusively([&](OptimizerSwapper& swapper) {
      if (rules) set_rules(*rules);
      Scratch scratch;
      try {
        follow_slot(slots_.at(index), true, scratch);
        without_gil([&] { swapper.start_update(id_of(index)); });
      } catch (...) {
        abandon_step();
        throw;
      }
      step_is_open_ = true;
    });
  }

  void wait_for(std::size_t index) {
    exclusively([&](OptimizerSwapper& swapper) {
      without_gil([&] { swapper.wait_for(id_of(index)); });
      if (!step_is_open_) slots_[index].loan.reset();
    });
  }

  void wait_except(std::vector<std::size_t> spared) {
    std::ranges::sort(spared);
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (slots_[index].loan && !std::ranges::binary_search(spared, index)) wait_for(index);
    }
  }

  void wait() {
    exclusively([&](OptimizerSwapper& swapper) {
      without_gil([&] { swapper.wait(); });
      if (!step_is_open_) end_loans();
    });
  }

  void move_state(const std::vector<StateSpec>& specs, bool writing) {
    std::vector<Array> arrays;
    std::vector<StateItem> items;
    for (const auto& [slot, field, memory, first] : specs) {
      const TensorView& view =
          arrays.emplace_back(import_array(memory, writing ? Use::source : Use::target)).view;
      if (view.dtype != DType::f32 || !view.place.on_host())
        fail(ErrorCode::invalid_argument, "state is f32 on the host");
      items.push_back({id_of(slot), field, {static_cast<float*>(view.data), view.count()}, first});
    }
    on_weights([&](OptimizerSwapper& swapper) {
      writing ? swapper.write_state(items) : swapper.read_state(items);
    });
  }

  const SwapId& id_of(std::size_t slot) const { return slots_.at(slot).id; }

  void close() {
    exclusively([this](OptimizerSwapper& swapper) {
      const std::vector<Slot> in_use_until_closed = std::exchange(slots_, {});
      without_gil([&] { swapper.close(); });
    });
  }

 private:
  struct Slot {
    SwapId id;
    nb::object holder;
    bool is_tensor;
    const void* data;
    DType dtype;
    int gpu;
    std::uint64_t count;
    nb::object
        loan{};  // Its gradient. Meanwhile its memory stays put, and its holder may be hidden.
  };

  /// Kept from one slot to the next, so that the shapes' memory is used again.
  struct Scratch {
    Array array;
    ConstTensorView gradient;
    nb::object grad_name = nb::steal(PyUnicode_InternFromString("grad"));
  };

  void set_rules(const std::vector<RuleSpec>& rules) {
    for (std::size_t group = 0; group < rules.size(); ++group)
      swapper_.rule_of(group) = rule_from(rules[group]);
  }

  /// The gradients are about to be let go. A step that is half applied cannot be taken again.
  void abandon_step() {
    without_gil([this] { step_is_open_ ? swapper_.close() : swapper_.clear_gradients(); });
    end_loans();
  }

  void end_loans() {
    for (Slot& slot : slots_) slot.loan.reset();
  }

  static bool is_tensor(nb::handle holder) { return nb::hasattr(holder, "__dlpack__"); }

  static Array weights_of(nb::handle holder, const std::string& name) {
    return store::concerning(name, [&] {
      return import_array(is_tensor(holder) ? nb::borrow(holder) : holder.attr("data"),
                          Use::target);
    });
  }

  std::size_t follow(SwapId id, nb::handle holder, const TensorView& view) {
    slots_.push_back({std::move(id), nb::borrow(holder), is_tensor(holder), view.data, view.dtype,
                      view.place.gpu, view.count()});
    return slots_.size() - 1;
  }

  /// With `lenders`, it also lends the gradients, in the same visit to each object.
  void follow_weights(nb::list* lenders = nullptr) {
    Scratch scratch;
    for (Slot& slot : slots_) {
      if (slot.loan) continue;
      follow_slot(slot, lenders != nullptr, scratch);
      if (slot.loan && slot.is_tensor) lenders->append(slot.holder);
    }
  }

  void follow_slot(Slot& slot, bool lends, Scratch& scratch) {
    const TensorView& view = scratch.array.view;
    store::concerning(slot.id.text(), [&] {
      import_array(slot.is_tensor ? slot.holder : slot.holder.attr("data"), Use::target,
                   scratch.array);
      if (view.data != slot.data || view.dtype != slot.dtype || view.place.gpu != slot.gpu ||
          view.count() != slot.count) {
        swapper_.move_weights(slot.id, view);
        slot.data = view.data;
        slot.gpu = view.place.gpu;
      }
      const nb::object gradient = lends ? slot.holder.attr(scratch.grad_name) : nb::none();
      if (gradient.is_none()) return;
      import_array(gradient, Use::source, scratch.array);
      ConstTensorView& lent = scratch.gradient;
      std::tie(lent.data, lent.dtype, lent.shape, lent.place) =
          std::tie(view.data, view.dtype, view.shape, view.place);
      swapper_.set_gradient(slot.id, lent);
      slot.loan = std::move(scratch.array.owner);
    });
  }

  std::vector<Slot> slots_;
  OptimizerSwapper swapper_;  // Goes first, as it may still be using their memory.
  std::mutex mutex_;
  bool step_is_open_ = false;
};

void bind_overlap(nb::class_<Optimizer>& optimizer) {
  optimizer.def("start_update", &Optimizer::start_update, "slot"_a, "rules"_a.none())
      .def("wait_for", &Optimizer::wait_for)
      .def("wait_except", &Optimizer::wait_except)
      .def("wait", &Optimizer::wait)
      .def("prefetch_state", [](Optimizer& self, std::size_t slot) {
        self.exclusively(
            [&](OptimizerSwapper& swapper) { swapper.prefetch_state(self.id_of(slot)); });
      });
}

void bind_checkpoints(nb::class_<Optimizer>& optimizer) {
  optimizer
      .def("has_checkpoint",
           [](Optimizer& self) {
             return self.exclusively(std::mem_fn(&OptimizerSwapper::awaits_resume));
           })
      .def("resume",
           [](Optimizer& self) {
             return bytes_from(
                 self.on_weights(std::mem_fn(&OptimizerSwapper::resume)).value().extra);
           })
      .def("checkpoint",
           [](Optimizer& self, const std::string& name, const nb::bytes& extra) {
             const CheckpointOptions options{name, text_of(extra)};
             return Handle(self.on_weights(
                 [&](OptimizerSwapper& swapper) { return swapper.checkpoint(options); }));
           })
      .def("checkpoints",
           [](Optimizer& self) {
             return records_of(self.exclusively(std::mem_fn(&OptimizerSwapper::checkpoints)));
           })
      .def("roll_back",
           [](Optimizer& self, const CheckpointId& id) {
             return bytes_from(
                 self.on_weights([&](OptimizerSwapper& swapper) { return swapper.roll_back(id); })
                     .extra);
           })
      .def("delete_checkpoint", [](Optimizer& self, const CheckpointId& id) {
        self.exclusively([&](OptimizerSwapper& swapper) {
          without_gil([&] { swapper.delete_checkpoint(id); });
        });
      });
}

void bind_state(nb::class_<Optimizer>& optimizer) {
  const auto info = [](Optimizer& self, std::size_t slot) {
    return self.exclusively(
        [&](OptimizerSwapper& swapper) { return swapper.info(self.id_of(slot)); });
  };
  optimizer
      .def("read_state", [](Optimizer& self,
                            const std::vector<StateSpec>& specs) { self.move_state(specs, false); })
      .def("write_state", [](Optimizer& self,
                             const std::vector<StateSpec>& specs) { self.move_state(specs, true); })
      .def("steps_of", [info](Optimizer& self, std::size_t slot) { return info(self, slot).steps; })
      .def("fields_of",
           [info](Optimizer& self, std::size_t slot) { return info(self, slot).fields; })
      .def("set_steps",
           [](Optimizer& self, std::size_t slot, std::uint64_t steps) {
             self.exclusively(
                 [&](OptimizerSwapper& swapper) { swapper.set_steps(self.id_of(slot), steps); });
           })
      .def_prop_rw(
          "steps_done",
          [](Optimizer& self) {
            return self.exclusively(std::mem_fn(&OptimizerSwapper::steps_done));
          },
          [](Optimizer& self, std::uint64_t steps) {
            self.exclusively([&](OptimizerSwapper& swapper) { swapper.set_steps_done(steps); });
          });
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  nb::class_<Optimizer> optimizer(module, "Optimizer");
  optimizer
      .def(nb::init<const Paths&, const Size&, bool, const std::string&, unsigned,
                    std::optional<unsigned>, const std::string&, const std::filesystem::path&,
                    const RuleSpec&, const std::optional<RanksSpec>&>(),
           "path"_a, "memory"_a, "durable"_a, "state"_a, "keep"_a, "keep_named"_a.none(),
           "backend"_a, "trace"_a, "rule"_a, "ranks"_a.none())
      .def_static("validate", [](const RuleSpec& rule) { rule_from(rule).validate(); })
      .def("set_group",
           [](Optimizer& self, std::size_t group, const RuleSpec& rule) {
             self.exclusively([&](OptimizerSwapper& swapper) {
               group == 0 ? void(swapper.rule_of(0) = rule_from(rule))
                          : void(swapper.add_group(rule_from(rule)));
             });
           })
      .def("add", &Optimizer::add, "id"_a.none(), "holder"_a, "group"_a, "gradient_type"_a,
           "slice"_a.none())
      .def("add_slices", &Optimizer::add_slices, "slices"_a, "group"_a, "rank"_a)
      .def("step", &Optimizer::step, "rules"_a, "max_grad_norm"_a.none(), "loss_scale"_a,
           "overlap"_a, "sum_over_ranks"_a)
      .def("stats",
           [](Optimizer& self) {
             return record_of(self.exclusively(std::mem_fn(&OptimizerSwapper::stats)));
           })
      .def("report",
           [](Optimizer& self) {
             return record_of(self.exclusively(std::mem_fn(&OptimizerSwapper::report)));
           })
      .def("directories",
           [](Optimizer& self) {
             return self.exclusively(std::mem_fn(&OptimizerSwapper::directories));
           })
      .def("close", &Optimizer::close);
  bind_overlap(optimizer);
  bind_checkpoints(optimizer);
  bind_state(optimizer);
}

}  // namespace swapline::python
