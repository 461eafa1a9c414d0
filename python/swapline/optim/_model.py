"""The registered parameters, and their way to the engine and back."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from swapline import _core
from swapline._interrupts import interrupts_deferred
from swapline.errors import Error, InvalidArgumentError
from swapline.optim._parts import Entry, Part, local, share_out
from swapline.optim._ranks import Ranks, replicas_of


class Model:
    def __init__(self, engine: _core.Optimizer, ranks: Ranks) -> None:
        self.engine = engine
        self.ranks = ranks
        self.entries: dict[torch.Tensor, Entry] = {}  # Twins lead to the same entry.
        self.shared: list[Entry] = []  # Replicated, with their state shared out over the ranks.
        self.replicas = 1  # How many ranks count each gradient in the norm.
        self.staged: list[Entry] = []  # Those that the engine cannot follow by itself.
        self._groups: list[list[torch.Tensor]] = []
        self._has_unchecked_replicas = False
        self._staging = threading.RLock()  # Other ranks' requests are served from a thread.

    def add_group(self, group: dict[str, Any], rule: tuple[str, dict[str, float]]) -> None:
        index = len(self._groups)
        entries = self._make_entries(group, index)
        self.engine.set_group(index, rule)
        self._groups.append(list(group["params"]))

        plain = [entry for entry in entries if not isinstance(entry.parameter, DTensor)]
        layout = [(entry.name, entry.parameter.shape, entry.parameter.dtype) for entry in plain]
        layouts = self.ranks.all_gather(layout)
        is_replicated = self.ranks.count > 1 and all(other == layout for other in layouts)
        if is_replicated and plain:
            self._add_shared(plain, index)
        for entry in entries:
            if not is_replicated or isinstance(entry.parameter, DTensor):
                self._add_whole(entry, index)

    def _make_entries(self, group: dict[str, Any], index: int) -> list[Entry]:
        """Checks all of the group before it records any."""
        names = group.get("param_names", [None] * len(group["params"]))
        candidates = [
            Entry(tensor, name, f"parameter {at} of group {index}" if name is None else repr(name))
            for at, (tensor, name) in enumerate(zip(group["params"], names, strict=True))
        ]
        if candidates and not self.entries:
            self.replicas = replicas_of(candidates[0].parameter)
        taken = {entry.name: entry.parameter for entry in self.entries.values()}
        for entry in candidates:
            if entry.name and taken.setdefault(entry.name, entry.parameter) is not entry.parameter:
                raise Error(
                    f"two parameters are named {entry.label}", "duplicate_id", id=entry.name
                )
            if (replicas := replicas_of(entry.parameter)) != self.replicas:
                raise InvalidArgumentError(
                    f"{entry.label} is replicated on {replicas} ranks and the first parameter on "
                    f"{self.replicas}; use one optimizer for each kind",
                    entry.name,
                )

        entries = []
        by_memory: dict[object, Entry] = {}
        for entry in candidates:
            if entry.parameter in self.entries:
                continue
            own = local(entry.parameter)
            memory = (own.device, own.data_ptr(), own.dtype, own.shape, own.stride())
            first = by_memory.setdefault(memory, entry) if own.numel() else entry
            self.entries[entry.parameter] = first
            if first is entry:
                entries.append(entry)
            else:
                first.twins.append(entry.parameter)
        return entries

    def _add_whole(self, entry: Entry, group: int) -> None:
        part = Part(entry, self.ranks.rank, 0, local(entry.parameter).numel())
        entry.parts.append(part)
        holder: object = entry.parameter
        if not entry.is_plain():
            holder = part
            self.staged.append(entry)
            entry.stage(self.ranks.rank, with_gradient=False)
        part.slot = self.engine.add(
            entry.name, holder, group, entry.gradient_type, entry.as_slice()
        )

    def _add_shared(self, entries: list[Entry], group: int) -> None:
        share_out(entries, self.ranks.count)
        for entry in entries:
            entry.stage(self.ranks.rank, with_gradient=False)
        own = [part for entry in entries for part in entry.parts if part.owner == self.ranks.rank]
        slices = [
            (p.entry.name, p, p.entry.gradient_type, p.entry.parameter.shape, p.first) for p in own
        ]
        slots = self.engine.add_slices(slices, group, self.ranks.rank) if own else []
        for part, slot in zip(own, slots, strict=True):
            part.slot = slot
        self.shared += entries
        self.staged += entries
        self._has_unchecked_replicas = True

    def require_same(self, groups: list[dict[str, Any]]) -> None:
        now = [group["params"] for group in groups]
        if list(map(len, now)) != list(map(len, self._groups)) or not all(
            all(map(operator.is_, *pair)) for pair in zip(now, self._groups, strict=True)
        ):
            raise InvalidArgumentError(
                "the parameters in param_groups have been replaced; create the optimizer after "
                "wrapping or sharding the model, and add to it only with add_param_group"
            )

    @contextmanager
    def visible(self) -> Iterator[None]:
        """Lets the engine read the weights."""
        with self._staging:
            try:
                for entry in self.staged:
                    entry.stage(self.ranks.rank, with_gradient=False)
                yield
            finally:
                for entry in self.staged:
                    entry.unstage(changed=False)

    @contextmanager
    def changing(self, by_gradients: bool) -> Iterator[None]:
        """Lets the engine write the weights, and then brings them to the model on every rank."""
        if by_gradients and self._has_unchecked_replicas:
            self.ranks.require_replicas(self.shared)
            self._has_unchecked_replicas = False
        if self.shared:
            self.ranks.sum(0)  # Until all are here, one of them may still be fetching this state.
        changed = False
        with interrupts_deferred(), self._staging:
            try:
                for entry in self.staged:
                    entry.stage(self.ranks.rank, by_gradients)
                yield
                self.ranks.spread_weights(
                    [entry for entry in self.shared if not by_gradients or entry.has_gradient()]
                )
                changed = True
            finally:
                for entry in self.staged:
                    entry.unstage(changed and (not by_gradients or entry.has_gradient()))
