"""Swaps the state of any torch optimizer, by stepping it a few parameters at a time."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.distributed.tensor import DTensor

from swapline import _core
from swapline._files import Paths, expanded, file_backed
from swapline._interrupts import interrupts_deferred
from swapline.errors import Error, InvalidArgumentError
from swapline.optim._base import MEMBER_KEYS, Group, SwappedOptimizer, settings_of

LEAST_SWAPPED_BYTES = 4096
STATE_BYTES_GUESS = 8  # For each element of a parameter that has no state yet.

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)
Batch = list[tuple[int, torch.Tensor]]  # Parameters, each with the number of its group.


class OnDisk(NamedTuple):
    """What `optimizer.state` holds in a tensor's place."""

    id: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class _Swapper:
    def __init__(self, optimizer: torch.optim.Optimizer, path: Paths, memory: int | str) -> None:
        budget = _core.parse_size(memory)
        self.state = optimizer.state
        self.directory = expanded(path)[0]
        # Half is the store's, for staging and reading ahead; the rest is two batches of tensors.
        self.store = _core.Store(expanded(path), budget // 2, durable=False)
        self.batch_bytes = budget // 4
        self.failure: BaseException | None = None
        self._numbers: dict[torch.Tensor, int] = {}

    def on_disk(self, batch: Batch) -> Iterator[tuple[dict[str, Any], str, OnDisk]]:
        for _, parameter in batch:
            state = self.state.get(parameter, {})
            yield from ((state, k, v) for k, v in list(state.items()) if isinstance(v, OnDisk))

    def batches(self, groups: list[Group]) -> list[Batch]:
        batches: list[Batch] = [[]]
        room = self.batch_bytes
        for number, group in enumerate(groups):
            for parameter in (one for one in group["params"] if one.grad is not None):
                size = sum(away.nbytes for *_, away in self.on_disk([(number, parameter)]))
                size = size or STATE_BYTES_GUESS * parameter.numel()
                if size > room and batches[-1]:
                    batches.append([])
                    room = self.batch_bytes
                batches[-1].append((number, parameter))
                room -= size
        return batches

    def swap_in(self, batch: Batch, following: Batch) -> None:
        outs = {}
        for state, key, away in self.on_disk(batch):
            outs[away.id] = torch.empty(away.shape, dtype=away.dtype, device=away.device)
            state[key] = outs[away.id]
        reading = self.store.get_many(outs)
        for *_, away in self.on_disk(following):
            self.store.prefetch(away.id)
        reading.wait()

    def swap_out(self, parameter: torch.Tensor, state: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Replaces the large tensors of `state`, and returns them to be written."""
        number = self._numbers.setdefault(parameter, len(self._numbers))
        leaving = {}
        for key, value in state.items():
            is_dense = type(value) is torch.Tensor and value.layout == torch.strided
            if is_dense and value.nbytes >= LEAST_SWAPPED_BYTES:
                state[key] = OnDisk(f"param{number}/{key}", value.shape, value.dtype, value.device)
                leaving[state[key].id] = value
        return leaving


class _Offloaded(torch.optim.Optimizer):
    """Goes in front of the optimizer's own class."""

    _swapper: _Swapper
    _own_step: Callable[..., Any]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._require_sound()
        with torch.enable_grad():
            loss = closure() if closure else None
        members = [{key: g[key] for key in MEMBER_KEYS if key in g} for g in self.param_groups]
        with interrupts_deferred():
            try:
                self._step_in_batches(self._swapper.batches(self.param_groups))
            except BaseException as error:
                self._swapper.failure = error
                raise
            finally:
                for group, own in zip(self.param_groups, members, strict=True):
                    group.update(own)
        return loss

    def _step_in_batches(self, batches: list[Batch]) -> None:
        swapper = self._swapper
        before = [settings_of(group) for group in self.param_groups]
        after: dict[int, Group] = {}
        writing = None
        for batch, following in zip(batches, [*batches[1:], []], strict=True):
            swapper.swap_in(batch, following)
            # Some optimizers count steps in the group, so each batch starts from the same settings.
            for number, group in enumerate(self.param_groups):
                group.update(copy.deepcopy(before[number]))
                group["params"] = [parameter for own, parameter in batch if own == number]
            self._own_step()
            for number in {own for own, _ in batch}:
                now = settings_of(self.param_groups[number])
                if repr(after.setdefault(number, now)) != repr(now):
                    raise InvalidArgumentError(
                        f"{type(self).__name__} keeps figures over all parameters in its groups, "
                        "so it cannot be stepped in batches"
                    )
            leaving: dict[str, torch.Tensor] = {}
            for _, parameter in batch:
                leaving |= swapper.swap_out(parameter, self.state.get(parameter, {}))
            if writing:
                writing.wait()
            writing = swapper.store.put_many(leaving)
        for number, group in enumerate(self.param_groups):
            group.update(after.get(number, before[number]))
        if writing:
            writing.wait()

    def _require_sound(self) -> None:
        if failure := self._swapper.failure:
            raise Error(f"a step failed halfway: {failure}", "invalid_state") from failure

    def state_dict(self) -> dict[str, Any]:
        """As the optimizer's own, but large tensors are on the CPU and backed by a file."""
        self._require_sound()
        result = super().state_dict()
        states = result["state"] = {key: dict(state) for key, state in result["state"].items()}
        away = [(s, k, v) for s in states.values() for k, v in s.items() if isinstance(v, OnDisk)]
        tensors = file_backed(self._swapper.directory, [(v.shape, v.dtype) for *_, v in away])
        for (state, key, _), tensor in zip(away, tensors, strict=True):
            state[key] = tensor
        self._swapper.store.get_many({v.id: state[key] for state, key, v in away}).wait()
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the optimizer load one parameter's state at a time, with its own conversions."""
        self._require_sound()
        super().load_state_dict({**state_dict, "state": {}})
        loaded = self.state
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for parameter, key in zip(parameters, keys, strict=True):
            if key in state_dict["state"]:
                super().load_state_dict({**state_dict, "state": {key: state_dict["state"][key]}})
                loaded[parameter] = self.state[parameter]
                self._swapper.store.put_many(
                    self._swapper.swap_out(parameter, loaded[parameter])
                ).wait()
        self.state = self._swapper.state = loaded

    def stats(self) -> dict[str, Any]:
        return self._swapper.store.stats()

    def close(self) -> None:
        self._swapper.store.close()


def offload(optimizer: AnyOptimizer, path: Paths, memory: int | str = "256MiB") -> AnyOptimizer:
    """Keeps the state of `optimizer` on disk from now on, and returns it.

    The optimizer must treat each parameter by itself, as Muon and Adafactor do. One parameter's
    state must fit in memory.
    """
    kind = type(optimizer)
    if isinstance(optimizer, _Offloaded | SwappedOptimizer):
        raise InvalidArgumentError(f"this {kind.__name__} keeps its state on disk already")
    if isinstance(optimizer, torch.optim.LBFGS) or optimizer.defaults.get("max_grad_norm"):
        raise InvalidArgumentError(
            f"{kind.__name__} computes over all parameters at once (as with max_grad_norm), so it "
            "cannot be stepped in batches"
        )
    if any(isinstance(one, DTensor) for group in optimizer.param_groups for one in group["params"]):
        raise InvalidArgumentError(
            "offload does not support DTensor parameters; swapline.optim does"
        )
    if "step" in vars(optimizer):
        raise InvalidArgumentError("call offload before creating a scheduler")

    swapper = _Swapper(optimizer, path, memory)
    for parameter, state in optimizer.state.items():
        replaced = dict(state)
        swapper.store.put_many(swapper.swap_out(parameter, replaced)).wait()
        state.update(replaced)

    # Step hooks are to run once, around the whole step.
    own_step = kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step  # type: ignore[attr-defined]
    optimizer.__class__ = type(kind.__name__, (_Offloaded, kind), {"_own_step": own_step})
    offloaded = cast(_Offloaded, optimizer)
    offloaded._swapper = swapper
    offloaded._patch_step_function()
    return optimizer
