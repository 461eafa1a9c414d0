"""Swapline keeps training state on NVMe. `Store` and `FileIo` work without torch."""

import importlib
from typing import TYPE_CHECKING, Any

from swapline._core import FileIo, Handle, Store
from swapline.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from swapline import deepspeed, optim
    from swapline._activations import offload_activations
    from swapline._checkpoint import Split, load_checkpoint, save_checkpoint
    from swapline._offload import offload

__all__ = [
    "Error",
    "FileIo",
    "Handle",
    "InvalidArgumentError",
    "Split",
    "Store",
    "deepspeed",
    "load_checkpoint",
    "offload",
    "offload_activations",
    "optim",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    """What needs torch is imported on first use."""
    if name in ("deepspeed", "optim"):
        return importlib.import_module(f"swapline.{name}")
    if name in ("Split", "load_checkpoint", "save_checkpoint"):
        return getattr(importlib.import_module("swapline._checkpoint"), name)
    if module := {"offload": "_offload", "offload_activations": "_activations"}.get(name):
        return getattr(importlib.import_module(f"swapline.{module}"), name)
    raise AttributeError(f"module 'swapline' has no attribute {name!r}")
