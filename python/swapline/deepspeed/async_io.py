"""What `AsyncIOBuilder().load()` returns. Names, arguments and results are DeepSpeed's."""

import functools
import os
import threading
import zlib

import torch

from swapline.deepspeed import _pinned
from swapline.deepspeed._queue import FileName, Queue, TransferError
from swapline.errors import InvalidArgumentError

__all__ = [
    "TransferError",
    "aio_handle",
    "aio_read",
    "aio_write",
    "copy_crc32",
    "crc32",
    "deepspeed_memcpy",
    "has_fast_crc32",
]

_SECTOR_BYTES = 512


class aio_handle:
    """The settings are only reported back: the engine sizes its requests itself. Thread-safe."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        for name, value in (
            ("block_size", block_size),
            ("queue_depth", queue_depth),
            ("intra_op_parallelism", intra_op_parallelism),
        ):
            if value < 1:
                raise InvalidArgumentError(f"{name} must be positive, not {value}")
        self._block_size = block_size
        self._queue_depth = queue_depth
        self._single_submit = bool(single_submit)
        self._overlap_events = bool(overlap_events)
        self._intra_op_parallelism = intra_op_parallelism
        self._queue = Queue()
        self._lock = threading.Lock()

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._intra_op_parallelism

    def get_alignment(self) -> int:
        """Nothing needs aligning, but callers lay out their buffers by this."""
        return self._intra_op_parallelism * _SECTOR_BYTES

    def async_pread(self, buffer: torch.Tensor, filename: FileName, file_offset: int = 0) -> int:
        with self._lock:
            self._queue.read(buffer, filename, file_offset, False)
        return 0

    def async_pwrite(
        self,
        buffer: torch.Tensor,
        filename: FileName | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        file = fd if filename is None else filename
        if file is None or (filename is not None and fd is not None):
            raise InvalidArgumentError("async_pwrite takes either a filename or an fd")
        with self._lock:
            self._queue.write(buffer, file, file_offset, False, awaited=False)
        return 0

    def wait(self) -> int:
        """Returns how many operations were pending, or raises the first failure."""
        with self._lock:
            return self._queue.wait()

    def pread(
        self,
        buffer: torch.Tensor,
        filename: FileName,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        awaited = not _async_argument(async_, keywords)
        with self._lock:
            self._queue.read(buffer, filename, file_offset, validate)
            return self._queue.wait() if awaited else 0

    def pwrite(
        self,
        buffer: torch.Tensor,
        filename: FileName,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        awaited = not _async_argument(async_, keywords)
        with self._lock:
            self._queue.write(buffer, filename, file_offset, validate, awaited)
            return self._queue.wait() if awaited else 0

    def sync_pread(self, buffer: torch.Tensor, filename: FileName, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: torch.Tensor, filename: FileName, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def read(
        self, buffer: torch.Tensor, filename: FileName, validate: bool, file_offset: int = 0
    ) -> int:
        # Another handle's, as this leaves the pending operations for `wait` to count.
        _shared_handle(os.getpid()).pread(buffer, filename, validate, False, file_offset)
        return 0

    def write(
        self, buffer: torch.Tensor, filename: FileName, validate: bool, file_offset: int = 0
    ) -> int:
        _shared_handle(os.getpid()).pwrite(buffer, filename, validate, False, file_offset)
        return 0

    def new_cpu_locked_tensor(self, num_elem: int, example_tenosr: torch.Tensor) -> torch.Tensor:
        """The keyword is spelled as DeepSpeed spells it."""
        return _pinned.allocate(int(num_elem), example_tenosr.dtype)

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        return _pinned.release(tensor)

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        return _pinned.is_pinned(buffer)


def aio_read(
    buffer: torch.Tensor,
    filename: FileName,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """Reads a whole file."""
    if os.path.isfile(filename) and (size := os.path.getsize(filename)) != buffer.nbytes:
        raise InvalidArgumentError(
            f"{os.fsdecode(filename)} has {size} bytes, but the buffer has {buffer.nbytes}"
        )
    return _shared_handle(os.getpid()).read(buffer, filename, validate)


def aio_write(
    buffer: torch.Tensor,
    filename: FileName,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return _shared_handle(os.getpid()).write(buffer, filename, validate)


def deepspeed_memcpy(dest: torch.Tensor, src: torch.Tensor) -> int:
    if dest.nbytes != src.nbytes:
        raise InvalidArgumentError(f"cannot copy {src.nbytes} bytes into {dest.nbytes}")
    _bytes_of(dest).copy_(_bytes_of(src.contiguous()))
    return 0


def has_fast_crc32() -> bool:
    """The two below are zlib's, so callers gain nothing over calling it themselves."""
    return False


def crc32(data: torch.Tensor, crc: int = 0) -> int:
    return zlib.crc32(_bytes_of(data).cpu().numpy().data, crc)


def copy_crc32(dst: torch.Tensor, src: torch.Tensor, crc: int = 0, nt: bool = False) -> int:
    deepspeed_memcpy(dst, src)
    return crc32(dst, crc)


@functools.cache
def _shared_handle(process: int) -> aio_handle:
    """One for each process, since an engine does not survive a fork."""
    return aio_handle()


def _async_argument(positional: bool | None, keywords: dict[str, bool]) -> bool:
    """DeepSpeed names it `async`, which Python reserves."""
    value = keywords.pop("async", None) if positional is None else positional
    if keywords:
        raise TypeError(f"unexpected keyword argument {next(iter(keywords))!r}")
    if value is None:
        raise TypeError("missing argument 'async'")
    return value


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        raise InvalidArgumentError("the tensor must be contiguous")
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
