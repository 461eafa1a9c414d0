import contextlib
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import NotRequired, Self, Unpack

from swapline import _core
from swapline._files import PathLike, Paths, expanded
from swapline.errors import Error, InvalidArgumentError
from swapline.optim import _extra
from swapline.optim._model import Model
from swapline.optim._overlap import Overlap
from swapline.optim._peers import Peers
from swapline.optim._ranks import GroupChoice, Ranks
from swapline.optim._state import StateMover, StateView

Group = dict[str, Any]
RuleSpec = tuple[str, dict[str, float]]

MEMBER_KEYS = ("params", "param_names")
UNSUPPORTED_KEYS = ("capturable", "differentiable")


class SwapOptions(TypedDict):
    """The arguments that every optimizer has beside torch's; see docs/pytorch.md."""

    path: Paths
    memory: NotRequired[int | str]
    max_grad_norm: NotRequired[float | None]
    resume: NotRequired[bool]
    state: NotRequired[Literal["exact", "compact"]]
    keep: NotRequired[int]
    keep_named: NotRequired[int | None]
    backend: NotRequired[str]
    trace: NotRequired[PathLike | None]
    process_group: NotRequired[GroupChoice]


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


class SwappedOptimizer(torch.optim.Optimizer):
    """A torch optimizer whose state lives on disk."""

    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, defaults: Group, **options: Unpack[SwapOptions]) -> None:
        if unknown := sorted(options.keys() - SwapOptions.__annotations__.keys()):
            raise InvalidArgumentError(f"{type(self).__name__} has no option {unknown[0]!r}")
        if options.get("path") is None:
            raise InvalidArgumentError("path is required: a directory on the drive to swap to")
        self.max_grad_norm = options.get("max_grad_norm")
        self.grad_norm: float | None = None
        self.step_skipped = False
        self._extra: Any = None
        self._initial_settings: list[Group] = []
        self._resumed_settings: list[Group] = []

        ranks = Ranks(options.get("process_group"))
        self._engine = _core.Optimizer(
            expanded(options["path"]),
            options.get("memory", "256MiB"),
            options.get("resume", False),
            options.get("state", "exact"),
            options.get("keep", 1),
            options.get("keep_named"),
            options.get("backend", "auto"),
            expanded(options.get("trace") or "")[0],
            self._checked_rule(defaults),
            (ranks.rank, ranks.count, ranks.all_gather) if ranks.count > 1 else None,
        )
        self._model = Model(self._engine, ranks)
        self._mover = StateMover(self._model)
        self._peers: Peers | None = None
        self._overlap: Overlap | None = None
        self._finalizer = weakref.finalize(self, self._engine.close)
        try:
            super().__init__(params, defaults)
            self.state = StateView(self._model)  # type: ignore[assignment]
            if self._engine.has_checkpoint():
                self._restore(self._engine.resume)
        except BaseException:
            self.close()
            raise

    def _rule_of(self, group: Group) -> RuleSpec:
        raise NotImplementedError

    def _checked_rule(self, group: Group) -> RuleSpec:
        for key in UNSUPPORTED_KEYS:
            if group.get(key):
                raise InvalidArgumentError(f"{key}=True is not supported")
        for key in group.keys() & SwapOptions.__annotations__.keys():
            raise InvalidArgumentError(f"{key} is an option of the optimizer, not of a group")
        rule = self._rule_of(group)
        _core.Optimizer.validate(rule)
        return rule

    def add_param_group(self, param_group: Group) -> None:
        rule = self._checked_rule({**self.defaults, **param_group})
        super().add_param_group(param_group)
        try:
            self._model.add_group(self.param_groups[-1], rule)
        except Error:
            self.param_groups.pop()
            raise
        if self._model.shared and not self._peers:
            self._peers = Peers(self._model.ranks, self._mover.export, self._engine.close)
            self._finalizer.detach()
            self._finalizer = weakref.finalize(self, self._peers.finish)
        self._initial_settings.append({key: _plain(param_group[key]) for key in self.defaults})

    def _current_rules(self) -> list[RuleSpec]:
        self._undo_scheduler_start()
        self._resumed_settings = []
        self._model.require_same(self.param_groups)
        return [self._checked_rule(group) for group in self.param_groups]

    def overlap(self, model: torch.nn.Module, *, in_backward: bool = False) -> None:
        """From now on `step` returns once the norm is known, and each use of a weight waits for it.

        With `in_backward`, each parameter's update begins as soon as its gradient is final.
        """
        if self._overlap:
            raise InvalidArgumentError("overlap has been called already")
        if in_backward and self.max_grad_norm is not None:
            raise InvalidArgumentError(
                "in_backward=True updates before the norm is known, so it cannot clip"
            )
        self._overlap = Overlap(model, self._model, self._current_rules, in_backward)
        if not self._peers:  # Which closes the engine later, and leaves nothing hidden.
            self._finalizer.detach()
            self._finalizer = weakref.finalize(self, self._overlap.close)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a backward pass only adds to the gradients, even with `in_backward`."""
        return self._overlap.accumulating() if self._overlap else contextlib.nullcontext()

    def wait(self) -> None:
        """Returns when every weight is up to date."""
        if self._overlap:
            self._overlap.wait()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        rules = self._current_rules()

        # GradScaler sets these two for the length of its call.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        loss_scale = 1.0 if scale is None else float(scale)
        veto = math.nan if found_inf is not None and found_inf else 0.0
        model = self._model
        stepping = self._overlap.stepping() if self._overlap else contextlib.nullcontext()
        with model.changing(by_gradients=True), stepping:
            applied, self.grad_norm, culprit, updated = self._engine.step(
                rules,
                self.max_grad_norm,
                loss_scale,
                self._overlap is not None,
                lambda squares: model.ranks.sum(squares + veto) / model.replicas,
            )
            self.step_skipped = not applied
            if applied:
                torch.autograd.graph.increment_version(updated)
        if self.step_skipped and found_inf is None:
            where = f"of {culprit!r}" if culprit else "on another rank"
            warnings.warn(f"the step was skipped: a gradient {where} is not finite", stacklevel=2)
        return loss

    @property
    def steps_done(self) -> int:
        return self._engine.steps_done

    def checkpoint(self, extra: Any = None, name: str = "") -> _core.Handle:
        """Saves the state, the weights, the groups' settings and `extra`, in the background."""
        self._undo_scheduler_start()
        settings = [settings_of(group) for group in self.param_groups]
        saved = _extra.encode({"extra": extra, "initial": self._initial_settings, "now": settings})
        with self._model.visible():
            return self._engine.checkpoint(name, saved)

    @property
    def extra(self) -> Any:
        """What the checkpoint that was resumed from carried, or None."""
        self._undo_scheduler_start()
        return self._extra

    def checkpoints(self) -> list[dict[str, Any]]:
        return self._engine.checkpoints()

    def roll_back(self, checkpoint: int | str) -> None:
        """Returns to a checkpoint, by number or name, and deletes those after it."""
        self._restore(lambda: self._engine.roll_back(checkpoint))
        self._resumed_settings = []

    def delete_checkpoint(self, checkpoint: int | str) -> None:
        self._engine.delete_checkpoint(checkpoint)

    def _restore(self, load: Callable[[], bytes]) -> None:
        with self._model.changing(by_gradients=False):
            saved = _extra.decode(load())
        self._extra = saved["extra"]
        self._resumed_settings = []
        for initial, before, now in zip(
            self._initial_settings, saved["initial"], saved["now"], strict=False
        ):
            # An argument that differs from the saved run's was changed on purpose, and wins.
            changed = {key for key in initial if initial[key] != before.get(key)}
            changed |= {f"initial_{key}" for key in changed}
            self._resumed_settings.append({key: now[key] for key in now.keys() - changed})
        self._apply_resumed_settings()

    def _apply_resumed_settings(self) -> None:
        for group, settings in zip(self.param_groups, self._resumed_settings, strict=False):
            group.update(settings)

    def _undo_scheduler_start(self) -> None:
        """A new scheduler sets the rate of step 0, and loading its state does not set it back."""
        if self._resumed_settings and hasattr(self.step, "_wrapped_by_lr_sched"):
            self._apply_resumed_settings()
            self._resumed_settings = []

    def state_dict(self) -> dict[str, Any]:
        """In torch's form. The tensors are fp32, on the CPU, and backed by a file."""
        self._undo_scheduler_start()
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        model, peers = self._model, self._peers
        others = set(range(model.ranks.count)) - {model.ranks.rank}
        exports = {rank: peers.fetch(rank) for rank in others} if peers else {}
        states = self._mover.read(list(dict.fromkeys(model.entries.values())), exports)

        numbers = {parameter: number for number, parameter in enumerate(model.entries)}
        result: dict[str, Any] = {
            "state": {
                numbers[parameter]: state
                for group in self.param_groups
                for parameter in group["params"]
                if (
                    state := states.get(model.entries[parameter])
                    or self._unstepped_state(group, parameter)
                )
            },
            "param_groups": [
                {**group, "params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def _unstepped_state(self, group: Group, parameter: torch.Tensor) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's or torch's. Nothing changes if it does not fit."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved_groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in self.param_groups]
        if (saved_sizes := [len(group["params"]) for group in saved_groups]) != sizes:
            raise InvalidArgumentError(
                f"the state dict has groups of {saved_sizes} parameters, and this optimizer {sizes}"
            )

        states = {}
        settings = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            _require_same_names(group, saved)
            # How the other optimizer ran is no part of its state.
            settings.append(
                {k: v for k, v in settings_of(saved).items() if k not in UNSUPPORTED_KEYS}
            )
            self._require_same_rule(group, {**group, **settings[-1]})
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                entry = self._model.entries[parameter]
                states[entry] = state_dict["state"].get(key) or {}
                self._mover.check(entry, states[entry])

        self._mover.write(states)
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group.update(loaded)
        if self._resumed_settings:  # Accelerate's `prepare` loads an optimizer's own state dict.
            self._resumed_settings = settings
            self._undo_scheduler_start()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _require_same_rule(self, group: Group, loaded: Group) -> None:
        (own, own_values), (theirs, their_values) = self._rule_of(group), self._checked_rule(loaded)
        if own != theirs or own_values.get("amsgrad") != their_values.get("amsgrad"):
            raise InvalidArgumentError(
                "the state dict has another amsgrad or decoupled_weight_decay; pass its values "
                "when creating the optimizer"
            )

    def stats(self) -> dict[str, Any]:
        return {**self._engine.stats(), "overlapped": self._overlap.hidden if self._overlap else 0}

    def report(self) -> dict[str, Any]:
        """Which backend, direct I/O and pinning are in use, and why not."""
        return self._engine.report()

    def close(self) -> None:
        """Waits for the last checkpoint, and lets go of the files. It takes no checkpoint."""
        if self._peers:
            self._peers.stop()
        (self._overlap or self._engine).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise InvalidArgumentError("this optimizer cannot be pickled or copied; use state_dict()")


def _plain(value: Any) -> Any:
    """A setting as it is now; schedulers change a tensor in place."""
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _require_same_names(group: Group, saved: Group) -> None:
    names, saved_names = group.get("param_names", []), saved.get("param_names", [])
    if names != saved_names and sorted(names) == sorted(saved_names):
        moved = next(name for name, other in zip(names, saved_names, strict=True) if name != other)
        raise InvalidArgumentError(f"{moved!r} has another position in the state dict", moved)
