"""Published checkpoints in and out, as safetensors."""

import os
from collections.abc import Mapping

import torch

from swapline._checkpoint_model import fill_model
from swapline._checkpoint_reader import (
    TYPE_NAMES,
    Checkpoint,
    Split,
    Splits,
    check_conversion,
    converted,
)
from swapline._core import Store, save_safetensors
from swapline._files import PathLike
from swapline.errors import Error, InvalidArgumentError

__all__ = ["Split", "load_checkpoint", "save_checkpoint"]


def _device_at(place: str | torch.device) -> torch.device:
    name = {"host": "cpu", "device": "cuda"}.get(str(place), str(place))
    kind, has_index, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (has_index and not index.isdigit()):
        raise InvalidArgumentError(
            f'place must be "host", "device", "cuda:N" or a swapline.Store, not {place!r}'
        )
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"there is no {name}; this process sees {count} GPUs", "unavailable")
    return torch.device(name)


def load_checkpoint(
    path: PathLike,
    model: torch.nn.Module | None = None,
    *,
    rank: int = 0,
    world_size: int = 1,
    place: str | torch.device | Store = "host",
    dtype: torch.dtype | None = None,
    splits: Splits | None = None,
    memory: int | str = "64MiB",
) -> dict[str, torch.Tensor]:
    """This rank's share of each tensor in a safetensors file, or in a folder of shards, by name.

    `splits` maps patterns of names, such as "*.q_proj.*", to splits; other tensors come whole.
    Without it, each of several ranks gets its flat slice of every tensor. `dtype` converts those
    of floating point. If `place` is a store, the values go there and the result has meta tensors.
    A `model` is filled too, and may be on the meta device.
    """
    check_conversion(dtype)
    if model is not None and isinstance(place, Store):
        raise InvalidArgumentError("a model's weights are placed on the host or a GPU, not a store")
    checkpoint = Checkpoint(path, rank, world_size, splits, memory)
    if model is not None and not isinstance(place, Store):
        return fill_model(model, checkpoint, _device_at(place), dtype)

    parts = {name: checkpoint.part(name) for name in checkpoint.stored_name}
    checkpoint.require_patterns_used()
    if dtype is not None:
        parts = {name: p._replace(dtype=converted(p.dtype, dtype)) for name, p in parts.items()}
    if isinstance(place, Store):
        checkpoint.load_to_store(parts, place)
        return {n: torch.empty(p.shape, dtype=p.dtype, device="meta") for n, p in parts.items()}
    distinct = list(dict.fromkeys(parts.values()))
    loaded = dict(zip(distinct, checkpoint.load(distinct, _device_at(place)), strict=True))
    return {name: loaded[part] for name, part in parts.items()}


def _identity(name: str, tensor: object) -> object:
    """The same for the names of a tied weight. Raises for what cannot be saved."""
    if not isinstance(tensor, torch.Tensor):
        problem = f"it is a {type(tensor).__name__}, not a tensor"
    elif tensor.is_meta:
        problem = "it is on the meta device, so it has no values"
    elif tensor.layout != torch.strided or tensor.dtype not in TYPE_NAMES:
        problem = f"safetensors cannot hold a {tensor.layout} tensor of {tensor.dtype}"
    else:
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj())
        return (tensor.device, tensor.data_ptr(), view) if tensor.data_ptr() else name
    raise InvalidArgumentError(f"{name!r}: {problem}", name)


def save_checkpoint(
    path: PathLike,
    weights: torch.nn.Module | Mapping[str, torch.Tensor],
    *,
    shard_size: int | str = "5GB",
    dtype: torch.dtype | None = None,
    metadata: Mapping[str, str] | None = None,
    memory: int | str = "64MiB",
) -> None:
    """Saves to one file if `path` ends in ".safetensors", and else to a folder of shards.

    A tied weight is stored once, under its first name. An earlier checkpoint at `path` is replaced
    only once the new one is whole and synced.
    """
    check_conversion(dtype)
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise InvalidArgumentError(f"metadata must be text, but {key!r} is {value!r}")
    ties: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        ties.setdefault(_identity(name, tensor), []).append(name)
    items = []
    for name, *aliases in ties.values():
        tensor = tensors[name]
        type_name, shape = TYPE_NAMES[converted(tensor.dtype, dtype)], list(tensor.shape)
        if type_name == "f4":
            shape = [*shape[:-1], 2 * (shape or [1])[-1]]
        items.append(((name, type_name, shape), aliases, tensor))
    save_safetensors(os.path.expanduser(path), items, shard_size, dict(metadata or {}), memory)
