"""Tensors in files, for state that may be larger than memory."""

import errno
import mmap
import os
import tempfile
from collections.abc import Sequence

import torch

from swapline.errors import Error

ALIGNMENT = 64

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def expanded(path: Paths) -> list[str]:
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return [os.path.expanduser(one) for one in paths]


def file_backed(
    directory: PathLike, specs: Sequence[tuple[Sequence[int], torch.dtype]]
) -> list[torch.Tensor]:
    """Zeroed tensors of the given shapes and types, in a nameless file that goes when they do."""
    sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in specs]
    total = sum(size + ALIGNMENT for size in sizes) + 1
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            # Reserved now, since a full disk would otherwise end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, total)
            mapping = mmap.mmap(file.fileno(), total)
    except OSError as error:
        code = "no_space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "io"
        message = f"cannot put {total:,} bytes of state into {str(directory)!r}: {error.strerror}"
        raise Error(message, code, error.errno, file=str(directory)) from error

    tensors = []
    offset = 0
    for (shape, dtype), size in zip(specs, sizes, strict=True):
        count = size // dtype.itemsize
        flat = (
            torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset)
            if count
            else torch.empty(0, dtype=dtype, device="cpu")
        )
        tensors.append(flat.view(tuple(shape)))
        offset += size + -size % ALIGNMENT
    return tensors
