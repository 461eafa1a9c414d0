"""The collectives that a job of several ranks needs, on torch.distributed."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from swapline.errors import InvalidArgumentError
from swapline.optim._parts import Entry, local

T = TypeVar("T")
GroupChoice = dist.ProcessGroup | Literal[False] | None


class Ranks:
    """This process's place in the job. Alone, its collectives are trivial."""

    def __init__(self, choice: GroupChoice) -> None:
        self.group = choice or None
        alone = choice is False or not (dist.is_available() and dist.is_initialized())
        self.rank = 0 if alone else dist.get_rank(self.group)
        self.count = 1 if alone else dist.get_world_size(self.group)

    def all_gather(self, own: T) -> list[T]:
        gathered = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(gathered, own, self.group)
        return gathered

    def sum(self, own: float) -> float:
        if self.count == 1:
            return own
        device = "cpu" if "gloo" in dist.get_backend(self.group) else "cuda"
        total = torch.tensor([own], dtype=torch.float64, device=device)
        dist.all_reduce(total, group=self.group)
        return total.item()

    def spread_weights(self, entries: Sequence[Entry]) -> None:
        """Sends each rank's share of replicated parameters to the others."""
        pending = [
            dist.broadcast(
                part.within(entry.weights()).reshape(-1).view(torch.uint8),
                group=self.group,
                group_src=part.owner,
                async_op=True,
            )
            for entry in entries
            for part in entry.parts
            if part.count
        ]
        for work in filter(None, pending):
            work.wait()

    def require_replicas(self, entries: Sequence[Entry]) -> None:
        """Sharing out the work is right only if all ranks hold the same weights and gradients."""

        def sample(tensor: torch.Tensor | None) -> str | None:
            if tensor is None or tensor.layout != torch.strided:
                return None
            flat = local(tensor).reshape(-1)
            return repr(flat[:: 1 + flat.numel() // 4096].double().cpu().sum().item())

        own = [(sample(entry.parameter), sample(entry.parameter.grad)) for entry in entries]
        for entry, *samples in zip(entries, *self.all_gather(own), strict=True):
            if len(set(samples)) > 1:
                raise InvalidArgumentError(
                    f"{entry.label} has the same name and shape on every rank, but other weights "
                    "or gradients; wrap the model in DistributedDataParallel, or pass "
                    "process_group=False to train each rank by itself",
                    entry.name,
                )


def replicas_of(parameter: torch.Tensor) -> int:
    """How many ranks hold the same shard."""
    count = 1
    if isinstance(parameter, DTensor):
        for size, placement in zip(parameter.device_mesh.shape, parameter.placements, strict=True):
            count *= size if placement.is_replicate() else 1
    return count
