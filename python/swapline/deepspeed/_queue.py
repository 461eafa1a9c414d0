"""One handle's pending operations. They overlap, with the outcome of running in order."""

import bisect
import fcntl
import os
import weakref
from collections import deque

import torch

from swapline._core import FileIo, Handle
from swapline.deepspeed._pinned import is_pinned
from swapline.errors import Error, InvalidArgumentError

FileName = str | bytes | os.PathLike[str]

# A transfer, its memory, path and offset, where to copy it to, and whether to validate it.
_Operation = tuple[Handle, torch.Tensor, str, int, torch.Tensor | None, bool]

_MOST_DESCRIPTORS = 64
_COMPARED_BYTES = 16 << 20


class TransferError(Error, RuntimeError):
    """A RuntimeError too, which is what callers of DeepSpeed's op catch."""


class _Ranges:
    """Disjoint ranges of a file or of memory."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []

    def claim(self, start: int, size: int) -> bool:
        """False if some of it is taken."""
        index = bisect.bisect_right(self._ends, start)
        if index < len(self._starts) and self._starts[index] < start + size:
            return False
        self._starts.insert(index, start)
        self._ends.insert(index, start + size)
        return True


class Queue:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._files: FileIo | None = None
        self._running: deque[_Operation] = deque()
        self._reading = False
        self._targets: dict[str, _Ranges] = {}  # By path; memory is under "".
        self._descriptors: dict[tuple[int, int], int] = {}  # By device and inode.
        self._started = 0
        self._failure: Error | None = None
        weakref.finalize(self, _abandon, self._running, self._descriptors)

    def read(self, buffer: torch.Tensor, file: FileName, offset: int, validate: bool) -> None:
        memory = _checked(buffer, offset)
        copy_to = None
        if not (memory.is_contiguous() and (memory.is_cpu or memory.is_cuda)):
            copy_to, memory = memory, torch.empty(memory.shape, dtype=memory.dtype, device="cpu")
        self._claim(True, "", memory.data_ptr(), memory.nbytes)
        self._start(memory, os.fsdecode(file), offset, copy_to, validate)
        if copy_to is not None:
            self._settle()  # What it overlaps is not known.

    def write(
        self, buffer: torch.Tensor, file: FileName | int, offset: int, validate: bool, awaited: bool
    ) -> None:
        memory = _checked(buffer, offset)
        if self._reading or len(self._descriptors) >= _MOST_DESCRIPTORS:
            self._settle()
        in_place = (memory.is_cpu or memory.is_cuda) if awaited else is_pinned(memory)
        if not (in_place and memory.is_contiguous()):
            # DeepSpeed lets the caller reuse an unpinned tensor at once.
            memory = torch.empty(memory.shape, dtype=memory.dtype, device="cpu").copy_(memory)
        path = self._reopenable(file) if isinstance(file, int) else os.fsdecode(file)
        self._claim(False, path, offset, memory.nbytes)
        self._start(memory, path, offset, None, validate)

    def wait(self) -> int:
        """Finishes everything, even after a failure. Returns how many operations there were."""
        self._settle()
        count, self._started = self._started, 0
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        return count

    def _claim(self, reading: bool, space: str, start: int, size: int) -> None:
        ranges = self._targets.get(space)
        if reading == self._reading and ranges is not None and ranges.claim(start, size):
            return
        if reading != self._reading or ranges is not None:
            self._finish_running()
        self._reading = reading
        ranges = self._targets[space] = _Ranges()
        ranges.claim(start, size)

    def _start(
        self,
        memory: torch.Tensor,
        path: str,
        offset: int,
        copy_to: torch.Tensor | None,
        validate: bool,
    ) -> None:
        if self._files is None:  # Some handles only ever allocate.
            self._files = FileIo()
        start = self._files.read if self._reading else self._files.write
        try:
            transfer = start(path, memory, offset)
        except Error:
            # It may be an earlier operation's failure, which is for `wait` to raise.
            while self._running:
                self._finish_oldest()
            transfer = start(path, memory, offset)
        self._running.append((transfer, memory, path, offset, copy_to, validate))
        self._started += 1

    def _settle(self) -> None:
        self._finish_running()
        _close_all(self._descriptors)

    def _finish_running(self) -> None:
        while self._running:
            self._finish_oldest()
        self._targets.clear()

    def _finish_oldest(self) -> None:
        transfer, memory, path, offset, copy_to, validate = self._running[0]
        try:
            transfer.wait()
            if validate:
                _compare(memory, path, offset)
            if copy_to is not None:
                copy_to.copy_(memory)
        except Error as error:
            self._failure = self._failure or _with_real_path(error, path)
        except (OSError, RuntimeError) as error:
            self._failure = self._failure or TransferError(f"{path}: {error}", file=path)
        self._running.popleft()  # Not sooner, so that waiting again after Ctrl-C works.

    def _reopenable(self, descriptor: int) -> str:
        """A path to the open file that holds if it is closed, renamed or deleted."""
        try:
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise InvalidArgumentError(f"descriptor {descriptor} is not open for writing")
            status = os.fstat(descriptor)
            identity = (status.st_dev, status.st_ino)
            if identity not in self._descriptors:
                self._descriptors[identity] = os.dup(descriptor)
        except OSError as error:
            message = f"cannot write to descriptor {descriptor}: {error.strerror}"
            raise TransferError(message, errno=error.errno) from None
        return f"/proc/self/fd/{self._descriptors[identity]}"


def _checked(buffer: torch.Tensor, offset: int) -> torch.Tensor:
    if not isinstance(buffer, torch.Tensor):
        raise InvalidArgumentError(f"the buffer must be a tensor, not {type(buffer).__name__}")
    if offset < 0:
        raise InvalidArgumentError(f"file_offset must not be negative, and it is {offset}")
    return buffer.detach()  # Keeps the memory even if the caller rebinds `buffer.data`.


def _compare(memory: torch.Tensor, path: str, offset: int) -> None:
    expected = memory.cpu().reshape(-1).view(torch.uint8).numpy() if memory.numel() else b""
    with open(path, "rb") as file:
        file.seek(offset)
        for at in range(0, len(expected), _COMPARED_BYTES):
            part = bytes(expected[at : at + _COMPARED_BYTES])
            if file.read(len(part)) != part:
                raise Error(f"validation failed: {path} differs from the tensor", "corrupt")


def _with_real_path(error: Error, path: str) -> TransferError:
    name = os.path.realpath(path) if path.startswith("/proc/self/fd/") else path
    return TransferError(str(error).replace(path, name), error.code, error.errno, file=name)


def _close_all(descriptors: dict[tuple[int, int], int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _abandon(running: deque[_Operation], descriptors: dict[tuple[int, int], int]) -> None:
    running.clear()  # Dropping a transfer waits for it.
    _close_all(descriptors)
