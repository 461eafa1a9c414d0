#include <mutex>
#include <shared_mutex>

#include "python/binding/common.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::python {
namespace {

using Arrays = nb::typed<nb::mapping, nb::str, nb::any>;

/// Each tensor of a batch gets an alias, and thousands of new objects would set off collections of
/// the application's whole heap.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

/// A store that Python threads may close while others use it.
class SharedStore {
 public:
  SharedStore(const Paths& path, const Size& memory, bool durable, unsigned keep,
              std::optional<unsigned> keep_named, const std::string& backend,
              const std::optional<std::filesystem::path>& trace)
      : store_(without_gil([&] {
          return std::make_unique<Store>(
              StoreOptions{listed(path),
                           bytes_in(memory),
                           durable,
                           {keep, keep_named.value_or(Retention().named)},
                           {.backend = backend, .trace = trace.value_or("")}});
        })) {}
  SharedStore(const SharedStore&) = delete;
  SharedStore& operator=(const SharedStore&) = delete;
  ~SharedStore() { close(false); }

  template <class Action>
  auto use(const Action& action) {
    const nb::gil_scoped_release released;
    const std::shared_lock lock(mutex_);
    return action(*store_);
  }

  /// Only a clean close commits: the garbage collector may run halfway through anything.
  void close(bool cleanly) {
    const nb::gil_scoped_release released;
    const std::lock_guard lock(mutex_);
    cleanly ? store_->close() : store_->abandon();
  }

  Handle put(const std::string& id, nb::handle memory, std::optional<std::uint64_t> first) {
    const Array array = store::concerning(id, [&] { return import_array(memory, Use::source); });
    return Handle(use([&](Store& store) {
                    return first ? store.put_range(id, *first, array.view)
                                 : store.put(id, array.view);
                  }),
                  {array.owner});
  }

  Handle get(const std::string& id, nb::handle memory, std::optional<std::uint64_t> first) {
    const Array array = store::concerning(id, [&] { return import_array(memory, Use::target); });
    return Handle(use([&](Store& store) {
                    return first ? store.get_range(id, *first, array.view)
                                 : store.get(id, array.view);
                  }),
                  {array.owner});
  }

  template <class Item, Use usage>
  Handle transfer_many(const Arrays& arrays) {
    std::vector<Item> items;
    std::vector<nb::object> owners;
    {
      const CollectorPause pause;
      nb::dict own;  // Other threads may run, and change the caller's.
      own.update(arrays);
      items.reserve(own.size());
      for (const std::pair<nb::handle, nb::handle> entry : own) {
        auto id = nb::cast<std::string>(entry.first);
        Array array = store::concerning(id, [&] { return import_array(entry.second, usage); });
        items.push_back({std::move(id), std::move(array.view)});
        owners.push_back(std::move(array.owner));
      }
    }
    return Handle(use([&](Store& store) {
                    if constexpr (usage == Use::source) {
                      return store.put(items);
                    } else {
                      return store.get(items);
                    }
                  }),
                  std::move(owners));
  }

 private:
  std::unique_ptr<Store> store_;
  std::shared_mutex mutex_;
};

void bind_tensors(nb::class_<SharedStore>& store_class) {
  const auto by_id = [](auto method) {
    return [=](SharedStore& self, const std::string& id) {
      return self.use([&](Store& store) { return (store.*method)(id); });
    };
  };
  store_class
      .def("put", &SharedStore::put, "id"_a, "array"_a, nb::kw_only(), "first"_a = nb::none(),
           "Adds or replaces a tensor, or with `first`, overwrites its elements from that flat "
           "index.")
      .def("get", &SharedStore::get, "id"_a, "out"_a, nb::kw_only(), "first"_a = nb::none(),
           "Reads a tensor into `out`, or with `first`, as many elements as `out` has.")
      .def("put_many", &SharedStore::transfer_many<PutItem, Use::source>, "arrays"_a)
      .def("get_many", &SharedStore::transfer_many<GetItem, Use::target>, "outs"_a)
      .def("prefetch", by_id(&Store::prefetch), "id"_a)
      .def("erase", by_id(&Store::erase), "id"_a)
      .def("__contains__", by_id(&Store::contains), "id"_a)
      .def(
          "info",
          [by_id](SharedStore& self, const std::string& id) {
            const TensorInfo info = by_id(&Store::info)(self, id);
            return std::pair(std::string(name_of(info.dtype)), info.shape);
          },
          "id"_a, "The element type and the shape.")
      .def("ids", [](SharedStore& self) {
        std::vector<std::string> texts;
        for (const SwapId& id : self.use(std::mem_fn(&Store::ids))) texts.push_back(id.text());
        return texts;
      });
}

void bind_checkpoints(nb::class_<SharedStore>& store_class) {
  const auto by_checkpoint = [](auto method) {
    return [=](SharedStore& self, const CheckpointId& id) {
      self.use([&](Store& store) { (store.*method)(id); });
    };
  };
  store_class
      .def(
          "commit",
          [](SharedStore& self, const std::string& name, const nb::bytes& extra) {
            const CheckpointOptions options{name, text_of(extra)};
            self.use([&](Store& store) { store.commit(options); });
          },
          "name"_a = "", "extra"_a = nb::bytes(""), "Makes all earlier calls durable, atomically.")
      .def_prop_ro(
          "extra",
          [](SharedStore& self) { return bytes_from(self.use(std::mem_fn(&Store::extra))); })
      .def("checkpoints",
           [](SharedStore& self) { return records_of(self.use(std::mem_fn(&Store::checkpoints))); })
      .def("roll_back", by_checkpoint(&Store::roll_back), "checkpoint"_a)
      .def("delete_checkpoint", by_checkpoint(&Store::delete_checkpoint), "checkpoint"_a);
}

}  // namespace

void use_store(nb::handle store, const std::function<void(Store&)>& action) {
  nb::cast<SharedStore&>(store).use(action);
}

void bind_store(nb::module_& module) {
  nb::class_<SharedStore> store_class(module, "Store",
                                      "Arrays by ID, on one or more drives, checksummed.");
  store_class
      .def(nb::init<const Paths&, const Size&, bool, unsigned, std::optional<unsigned>,
                    const std::string&, const std::optional<std::filesystem::path>&>(),
           "path"_a, "memory"_a = "256MiB", nb::kw_only(), "durable"_a = true, "keep"_a = 1,
           "keep_named"_a = nb::none(), "backend"_a = "auto", "trace"_a = nb::none())
      .def("stats",
           [](SharedStore& self) { return record_of(self.use(std::mem_fn(&Store::stats))); })
      .def("report",
           [](SharedStore& self) { return record_of(self.use(std::mem_fn(&Store::report))); })
      .def(
          "close", [](SharedStore& self) { self.close(true); }, "Commits if anything has changed.")
      .def(
          "__enter__", [](SharedStore& self) { return &self; }, nb::rv_policy::none)
      .def("__exit__", [](SharedStore& self, const nb::args& exception) {
        self.close(exception[0].is_none());
      });
  bind_tensors(store_class);
  bind_checkpoints(store_class);
}

}  // namespace swapline::python
