"""The tensors that DeepSpeed calls pinned: those that an operation may use in place."""

import contextlib
import mmap
import weakref

import torch

from swapline.errors import Error, InvalidArgumentError

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Not locked, so `ulimit -l` does not bound it: the engine has locked staging of its own."""
    if count < 0:
        raise InvalidArgumentError(f"a tensor cannot have {count} elements")
    size = max(count, 1) * dtype.itemsize
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        message = f"cannot allocate a tensor of {size} bytes: {error.strerror}"
        raise Error(message, "unavailable", error.errno) from None
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(mapping, dtype=dtype)
    _mappings[tensor.data_ptr()] = mapping
    return tensor if count else tensor[:0]


def release(tensor: torch.Tensor) -> bool:
    """The memory goes with its last view, so none is left dangling."""
    return not tensor.storage_offset() and _mappings.pop(_base_of(tensor), None) is not None


def is_pinned(tensor: torch.Tensor) -> bool:
    if _base_of(tensor) in _mappings:
        return True
    from deepspeed.accelerator import get_accelerator

    return tensor.is_cpu and bool(tensor.is_pinned() or get_accelerator().is_pinned(tensor))


def _base_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
