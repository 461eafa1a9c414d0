"""Moves state between the engine and the dictionaries that torch's optimizers use."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from swapline._files import file_backed
from swapline.errors import InvalidArgumentError
from swapline.optim._model import Model
from swapline.optim._parts import Entry, Part, local

BATCH_ELEMENTS = 1 << 20  # A batch is also one message between ranks.
BATCHES_IN_A_WRITE = 8  # Enough to keep the disk busy.

State = dict[str, Any]


class Summary(NamedTuple):
    steps: int
    fields: list[str]


class Piece(NamedTuple):
    part: Part
    field: str
    first: int  # Within the part.
    length: int


def batches(parts: Sequence[Part], summaries: Sequence[Summary]) -> Iterator[list[Piece]]:
    """All fields of a stretch travel together, so that its tiles are read once."""
    batch: list[Piece] = []
    room = BATCH_ELEMENTS
    for part, (_, fields) in zip(parts, summaries, strict=True):
        stride = BATCH_ELEMENTS // 4
        for first in range(0, part.count, stride):
            count = min(stride, part.count - first)
            if count * len(fields) > room:
                yield batch
                batch, room = [], BATCH_ELEMENTS
            batch += [Piece(part, field, first, count) for field in fields]
            room -= count * len(fields)
    if batch:
        yield batch


def window(state: Mapping[str, Any], piece: Piece) -> torch.Tensor:
    start = piece.part.first + piece.first
    return local(state[piece.field]).reshape(-1)[start : start + piece.length]


class StateMover:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._engine = model.engine

    def summary_of(self, part: Part) -> Summary:
        steps = self._engine.steps_of(part.slot)
        return Summary(steps, self._engine.fields_of(part.slot) if steps else [])

    def parts_of(self, rank: int, entries: Iterable[Entry]) -> list[Part]:
        return [part for entry in entries for part in entry.parts if part.owner == rank]

    def export(self) -> Iterator[bytes]:
        """This rank's share of the replicated parameters, for `read` on another rank."""
        parts = self.parts_of(self._model.ranks.rank, self._model.shared)
        summaries = [self.summary_of(part) for part in parts]
        yield json.dumps(summaries).encode()
        for batch in batches(parts, summaries):
            message = bytearray(4 * sum(piece.length for piece in batch))
            values = torch.frombuffer(message, dtype=torch.float32)
            self._read(batch, values.split([piece.length for piece in batch]))
            yield bytes(message)

    def read(
        self, entries: Sequence[Entry], others: Mapping[int, Iterator[bytes]]
    ) -> dict[Entry, State]:
        """The state of those entries that have any. `others` has the other ranks' exports."""
        own = self.parts_of(self._model.ranks.rank, entries)
        shares = {self._model.ranks.rank: (own, [self.summary_of(part) for part in own])}
        for rank, messages in others.items():
            summaries = [Summary(*pair) for pair in json.loads(next(messages))]
            shares[rank] = (self.parts_of(rank, self._model.shared), summaries)
        states = self._allocate(
            {
                part.entry: summary
                for share in shares.values()
                for part, summary in zip(*share, strict=True)
                if summary.steps
            }
        )

        pieces = [piece for batch in batches(*shares[self._model.ranks.rank]) for piece in batch]
        self._read(pieces, [window(states[piece.part.entry], piece) for piece in pieces])
        for rank, messages in others.items():
            for batch, message in zip(batches(*shares[rank]), messages, strict=True):
                values = torch.frombuffer(bytearray(message), dtype=torch.float32)
                for piece, got in zip(
                    batch, values.split([one.length for one in batch]), strict=True
                ):
                    window(states[piece.part.entry], piece).copy_(got)
        return states

    def _allocate(self, summaries: Mapping[Entry, Summary]) -> dict[Entry, State]:
        keys = [(entry, field) for entry, summary in summaries.items() for field in summary.fields]
        states: dict[Entry, State] = {
            entry: {"step": torch.tensor(float(summary.steps), device="cpu")}
            for entry, summary in summaries.items()
        }
        tensors = self.allocate_like([entry.parameter for entry, _ in keys])
        for (entry, field), tensor in zip(keys, tensors, strict=True):
            states[entry][field] = tensor
        return states

    def allocate_like(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        specs = [(local(parameter).shape, torch.float32) for parameter in parameters]
        return list(
            map(_sharded_like, parameters, file_backed(self._engine.directories()[0], specs))
        )

    def _read(self, pieces: Sequence[Piece], outs: Sequence[torch.Tensor]) -> None:
        specs = [(p.part.slot, p.field, out, p.first) for p, out in zip(pieces, outs, strict=True)]
        with self._model.visible():
            self._engine.read_state(specs)

    def check(self, entry: Entry, state: Mapping[str, Any]) -> None:
        for part in self.parts_of(self._model.ranks.rank, [entry]):
            needed = set(self._engine.fields_of(part.slot)) - {"master"}
            given = {key for key, value in state.items() if value is not None} - {"step", "master"}
            if state and given != needed:
                raise InvalidArgumentError(
                    f"the state of {entry.label} has {sorted(given)}, but its rule keeps "
                    f"{sorted(needed)}",
                    entry.name,
                )
        shape = local(entry.parameter).shape
        for field, value in state.items():
            if field != "step" and value is not None and local(value).shape != shape:
                raise InvalidArgumentError(
                    f"{field} of {entry.label} is {tuple(local(value).shape)}, but the "
                    f"parameter is {tuple(shape)}",
                    entry.name,
                )

    def write(self, states: Mapping[Entry, Mapping[str, Any]]) -> None:
        """An empty state starts its parameter afresh. Values convert a batch at a time."""
        parts = self.parts_of(self._model.ranks.rank, states)
        # torch's SGD keeps no count, and treats every step but the first alike.
        steps = {
            entry: int(state.get("step", 1 if state else 0)) for entry, state in states.items()
        }
        parts = [part for part in parts if steps[part.entry] or self._engine.steps_of(part.slot)]
        summaries = [
            Summary(steps[part.entry], self._engine.fields_of(part.slot)) for part in parts
        ]

        def values_of(piece: Piece) -> torch.Tensor:
            entry = piece.part.entry
            if steps[entry] and states[entry].get(piece.field) is not None:
                return window(states[entry], piece).to("cpu", torch.float32)
            if piece.field == "master":
                return window({"master": entry.weights()}, piece).to("cpu", torch.float32)
            return torch.zeros(piece.length, dtype=torch.float32, device="cpu")

        with self._model.visible():
            pending: list[Piece] = []
            for count, batch in enumerate([*batches(parts, summaries), []], 1):
                pending += batch
                if count % BATCHES_IN_A_WRITE == 0 or not batch:
                    self._engine.write_state(
                        [(p.part.slot, p.field, values_of(p), p.first) for p in pending]
                    )
                    pending = []
        for part, summary in zip(parts, summaries, strict=True):
            self._engine.set_steps(part.slot, summary.steps)
        self._engine.steps_done = max(steps.values(), default=0)


def _sharded_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        return shard
    # Not `from_local`, which would move the shard to the GPU.
    spec = parameter._spec
    assert spec.tensor_meta
    meta = spec.tensor_meta._replace(dtype=shard.dtype)
    return DTensor(shard, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


class StateView(Mapping[torch.Tensor, Mapping[str, Any]]):
    """`optimizer.state`. Each look-up reads a copy from disk."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._mover = StateMover(model)

    def __bool__(self) -> bool:
        return self._model.engine.steps_done > 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (parameter for parameter in self._model.entries if parameter in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, parameter: object) -> bool:
        entry = self._model.entries.get(parameter) if isinstance(parameter, torch.Tensor) else None
        own = self._mover.parts_of(self._model.ranks.rank, [entry] if entry else [])
        return any(self._model.engine.steps_of(part.slot) for part in own)

    def __getitem__(self, parameter: torch.Tensor) -> Mapping[str, Any]:
        entry = self._model.entries[parameter]
        if any(part.owner != self._model.ranks.rank for part in entry.parts):
            raise InvalidArgumentError(
                f"other ranks hold the state of {entry.label}; use state_dict()", entry.name
            )
        return MappingProxyType(self._mover.read([entry], {}).get(entry, {}))
