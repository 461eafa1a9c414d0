"""A checkpoint's tensors as one rank sees them, in torch's terms."""

import fnmatch
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from swapline._core import SafetensorsReader, Share, SplitKind, Store
from swapline._files import PathLike
from swapline.errors import InvalidArgumentError

_TORCH_NAMES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
    "c64": "complex64",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "f8_e4m3_fnuz": "float8_e4m3fnuz",
    "f8_e5m2_fnuz": "float8_e5m2fnuz",
    "f8_e8m0": "float8_e8m0fnu",
    "f4": "float4_e2m1fn_x2",
}
TORCH_TYPES: dict[str, torch.dtype] = {
    ours: getattr(torch, theirs) for ours, theirs in _TORCH_NAMES.items() if hasattr(torch, theirs)
}
TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


@dataclass(frozen=True)
class Split:
    """Divides dimension `dim` among the ranks.

    `heads` says that it is made of parts with so many heads each, such as (32, 8, 8) for a fused
    QKV weight. Each rank then gets its own heads of every part.
    """

    dim: int
    heads: Sequence[int] = ()


Splits = Mapping[str, Split | Literal["whole", "flat", "rows", "columns"]]


class Part(NamedTuple):
    """What a rank gets of one tensor of the checkpoint."""

    name: str
    share: Share
    dtype: torch.dtype
    shape: tuple[int, ...]


def is_plain_float(dtype: torch.dtype) -> bool:
    """The types that block-scaled weights are made of mean nothing alone, and are not converted."""
    return TYPE_NAMES.get(dtype) not in (None, "f4", "f8_e8m0") and dtype.is_floating_point


def check_conversion(dtype: torch.dtype | None) -> None:
    if dtype is not None and not is_plain_float(dtype):
        raise InvalidArgumentError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")


def converted(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted is not None and is_plain_float(own) else own


def _spelled_out(split: object) -> tuple[SplitKind, int, tuple[int, ...]]:
    if split in ("whole", "flat"):
        return SplitKind[str(split)], 0, ()
    if split in ("rows", "columns"):
        split = Split(0 if split == "rows" else 1)
    if not isinstance(split, Split) or min([split.dim, *split.heads]) < 0:
        raise InvalidArgumentError(
            'a split is "whole", "flat", "rows", "columns" or a swapline.Split without negative '
            f"numbers, not {split!r}"
        )
    return SplitKind.along, split.dim, tuple(split.heads)


class Checkpoint:
    def __init__(
        self, path: PathLike, rank: int, world_size: int, splits: Splits | None, memory: int | str
    ) -> None:
        if not 0 <= rank < world_size:
            raise InvalidArgumentError(f"there is no rank {rank} of {world_size}")
        # Equal splits get one object, so that the parts of tied weights compare equal.
        share = functools.cache(lambda split: Share(split[0], split[1], split[2], rank, world_size))
        is_flat = splits is None and world_size > 1
        self._default = share(_spelled_out("flat" if is_flat else "whole"))
        self._patterns = {
            pattern: (re.compile(fnmatch.translate(pattern)), share(_spelled_out(split)))
            for pattern, split in (splits or {}).items()
        }
        self._unused = set(self._patterns)
        self._reader = SafetensorsReader(os.path.expanduser(path), memory)
        self.stored_name = {name: name for name in self._reader.names()} | self._reader.aliases()

    def part(self, name: str, also_known_as: Sequence[str] = ()) -> Part:
        """The split is that of the first pattern that matches any of the names."""
        matching = [
            pattern
            for pattern, (regex, _) in self._patterns.items()
            if regex.match(name) or any(map(regex.match, also_known_as))
        ]
        self._unused.difference_update(matching)
        share = self._patterns[matching[0]][1] if matching else self._default
        type_name, shape = self._reader.info(name, share)
        is_packed = type_name == "f4"
        if type_name not in TORCH_TYPES or (is_packed and shape[-1] % 2):
            raise InvalidArgumentError(f"{name!r}: torch cannot hold {type_name}{shape}", name)
        if is_packed:
            shape[-1] //= 2
        return Part(self.stored_name[name], share, TORCH_TYPES[type_name], tuple(shape))

    def require_patterns_used(self) -> None:
        """A mistyped pattern would leave its weights whole."""
        if self._unused:
            raise InvalidArgumentError(f"no tensor matches the splits {sorted(self._unused)}")

    def load(self, parts: Sequence[Part], device: torch.device) -> list[torch.Tensor]:
        if device.type != "cpu":
            tensors = [torch.empty(part.shape, dtype=part.dtype, device=device) for part in parts]
            self.read(parts, tensors)
            return tensors
        buffers = self._reader.load([(p.name, p.share, TYPE_NAMES[p.dtype]) for p in parts])
        return [
            torch.frombuffer(buffer, dtype=part.dtype).view(part.shape)
            if len(buffer)
            else torch.empty(part.shape, dtype=part.dtype, device=device)
            for part, buffer in zip(parts, buffers, strict=True)
        ]

    def read(self, parts: Sequence[Part], tensors: Sequence[torch.Tensor]) -> None:
        items = [(part.name, part.share, out) for part, out in zip(parts, tensors, strict=True)]
        self._reader.read(items).wait()

    def load_to_store(self, parts: Mapping[str, Part], store: Store) -> None:
        items = [(name, part.share, TYPE_NAMES[part.dtype]) for name, part in parts.items()]
        self._reader.load_to_store(items, store)
