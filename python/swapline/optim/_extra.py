"""What a checkpoint carries beside the state. Loading it runs no code."""

import io
import pickle
from typing import Any

import torch

from swapline.errors import Error, InvalidArgumentError


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def encode(value: Any) -> bytes:
    """Refuses now what could not be loaded later, when the run would depend on it."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _load(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        reasons = [line for line in str(error).splitlines() if "Unsupported" in line]
        raise InvalidArgumentError(
            "extra and param_groups may hold only tensors, numbers, strings and containers of "
            f"them: {reasons[0].strip() if reasons else error}"
        ) from error
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    try:
        return _load(data)
    except (pickle.PickleError, RuntimeError, EOFError, IndexError) as error:
        message = "the checkpoint's extra was not written by swapline.optim, or would run code"
        raise Error(message, "layout_mismatch") from error
