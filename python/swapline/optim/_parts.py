"""How a torch parameter, or this rank's share of it, becomes memory that the engine can follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from swapline.errors import InvalidArgumentError

TRAINABLE_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(eq=False)
class Part:
    """Elements `first` to `first + count` of a parameter's local tensor, in row-major order."""

    entry: "Entry"
    owner: int
    first: int
    count: int
    slot: int = -1  # In the owner's engine.
    data: torch.Tensor | None = None  # These two are what the engine reads, if not the parameter.
    grad: torch.Tensor | None = None

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count == tensor.numel():
            return tensor
        return tensor.view(-1)[self.first : self.first + self.count]


@dataclass(eq=False)
class Entry:
    """A parameter. One that is not contiguous is updated by way of a contiguous copy."""

    parameter: torch.Tensor
    name: str | None
    label: str  # For messages.
    parts: list[Part] = field(default_factory=list)
    twins: list[torch.Tensor] = field(default_factory=list)  # Other objects on the same memory.
    copy: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if problem := _unsupported(self.parameter):
            raise InvalidArgumentError(f"{self.label} {problem}", self.name)

    @property
    def gradient_type(self) -> str:
        dtype = getattr(self.parameter, "grad_dtype", None) or self.parameter.dtype
        return TRAINABLE_TYPES.get(dtype, "bf16")

    def as_slice(self) -> tuple[Sequence[int], int] | None:
        """The whole shape and this rank's first element, for a tensor that is sharded by rows."""
        whole = self.parameter
        if not isinstance(whole, DTensor) or not all(
            one.is_replicate() or (type(one) is Shard and one.dim == 0) for one in whole.placements
        ):
            return None
        _, offsets = compute_local_shape_and_global_offset(
            whole.shape, whole.device_mesh, whole.placements
        )
        has_rows = whole.ndim > 0 and local(whole).numel() > 0
        return whole.shape, offsets[0] * math.prod(whole.shape[1:]) if has_rows else 0

    def is_plain(self) -> bool:
        """Whether the engine can follow the parameter itself, with no work in Python."""
        simple = not isinstance(self.parameter, DTensor) and self.parameter.is_contiguous()
        return simple and not self.twins

    def weights(self) -> torch.Tensor:
        return local(self.parameter) if self.copy is None else self.copy

    def stage(self, rank: int, with_gradient: bool) -> None:
        weights = local(self.parameter)
        if weights.is_contiguous():
            self.copy = None
        else:
            self.copy = weights = weights.contiguous()
        gradient = self._gradient() if with_gradient else None
        for part in self.parts:
            if part.owner == rank:
                part.data = part.within(weights)
                part.grad = None if gradient is None else part.within(gradient)

    def unstage(self, changed: bool) -> None:
        if changed and self.copy is not None:
            local(self.parameter).copy_(self.copy)
        elif changed:
            torch.autograd.graph.increment_version(self.parameter)
        self.copy = None
        for part in self.parts:
            part.data = part.grad = None

    def has_gradient(self) -> bool:
        return any(one.grad is not None for one in (self.parameter, *self.twins))

    def _gradient(self) -> torch.Tensor | None:
        total = None
        for tensor in (self.parameter, *self.twins):
            if (gradient := tensor.grad) is None:
                continue
            if gradient.layout != torch.strided:
                raise InvalidArgumentError(f"{self.label} has a sparse gradient", self.name)
            if isinstance(gradient, DTensor) and isinstance(tensor, DTensor):
                gradient = gradient.redistribute(placements=tensor.placements)
            total = local(gradient) if total is None else total + local(gradient)
        return None if total is None else total.contiguous()


def _unsupported(parameter: torch.Tensor) -> str | None:
    plain = local(parameter)
    if plain.device.type not in ("cpu", "cuda"):
        return f"is on the {plain.device.type} device; only CPU and CUDA memory can be trained"
    if plain.layout != torch.strided or plain.is_nested or plain.is_quantized:
        return "is sparse, nested or quantized; only dense tensors are supported"
    if type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(plain).__name__}, which is not supported"
    if parameter.requires_grad and plain.dtype not in TRAINABLE_TYPES:
        return f"is {plain.dtype}; float32, bfloat16 and float16 can be trained"
    return None


def share_out(entries: Sequence[Entry], ranks: int) -> None:
    """Lays replicated parameters end to end, and gives each rank an equal stretch."""
    counts = [entry.parameter.numel() for entry in entries]
    stretch = max(1, -(-sum(counts) // ranks))
    for entry, count, end in zip(entries, counts, accumulate(counts), strict=True):
        start = end - count
        if count == 0:
            entry.parts.append(Part(entry, 0, 0, 0))  # It still counts its steps.
            continue
        for owner in range(start // stretch, -(-end // stretch)):
            first, last = max(start, owner * stretch), min(end, (owner + 1) * stretch)
            entry.parts.append(Part(entry, owner, first - start, last - first))
