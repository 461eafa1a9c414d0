"""Puts Swapline's op where DeepSpeed looks for its own."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swapline.errors import Error

_OP_NAME = "async_io"
_STARTUP = str(Path(__file__).with_name("_startup"))

_redirected: set[type] = set()


def install() -> None:
    """Makes `AsyncIOBuilder().load()` return Swapline's op, here and in child processes.

    Call it before `deepspeed.initialize`: handles that exist already stay DeepSpeed's own.
    """
    from deepspeed.ops.op_builder import AsyncIOBuilder

    from swapline.deepspeed import async_io

    if getattr(AsyncIOBuilder, "NAME", None) != _OP_NAME:
        raise Error("DeepSpeed has no async_io op to replace on this accelerator", "unavailable")
    for builder in _builders() - _redirected:
        _answer(builder, "load", async_io)
        _answer(builder, "is_compatible", True)
        _redirected.add(builder)
    install_in_children()


def install_in_children() -> None:
    """Spawned workers and launched ranks start afresh, and inherit only the environment."""
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if _STARTUP not in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *entries])


def _builders() -> set[type]:
    """Each accelerator has a class of its own."""
    found = (
        vars(module).get("AsyncIOBuilder")
        for name, module in list(sys.modules.items())
        if name.startswith(("deepspeed.ops.op_builder", "op_builder")) and module is not None
    )
    return {builder for builder in found if isinstance(builder, type)}


def _answer(builder: type, method: str, answer: object) -> None:
    original: Callable[..., object] = getattr(builder, method)

    def replacement(self: Any, *args: object, **keywords: object) -> object:
        # In some releases the builder of the GDS op is a subclass.
        return answer if self.NAME == _OP_NAME else original(self, *args, **keywords)

    setattr(builder, method, replacement)
