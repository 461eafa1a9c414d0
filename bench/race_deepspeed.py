"""The drop-in against DeepSpeed's own async_io op, through the same calls."""

import functools
import os
import tempfile
import time
from typing import Any

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from harness import Figures, interleave, make_parser, print_table

from swapline.deepspeed import async_io

KIB, MIB = 1 << 10, 1 << 20
TUNED = {
    "block_size": MIB,
    "queue_depth": 32,
    "single_submit": False,
    "overlap_events": True,
    "intra_op_parallelism": 2,
}
# A name, a tensor's bytes and how many there are.
CASES = [("16 KiB", 16 * KIB, 2000), ("1 MiB", MIB, 256), ("256 MiB", 256 * MIB, 2)]


def timed(handle: Any, start: Any, tensors: list[torch.Tensor], files: list[str]) -> float:
    """MiB/s. Asynchronous calls are all started and then waited for once, as in a swapper."""
    began = time.perf_counter()
    for tensor, file in zip(tensors, files, strict=True):
        if (completed := start(tensor, file, 0)) < 0:
            raise RuntimeError(f"cannot start on {file}; raise ulimit -n above {len(files)}")
    if completed == 0:
        handle.wait()
    return sum(tensor.nbytes for tensor in tensors) / MIB / (time.perf_counter() - began)


def race(op: Any, data: torch.Tensor, size: int, parent: str) -> Figures:
    handle = op.aio_handle(**TUNED)
    buffer = handle.new_cpu_locked_tensor(data.numel(), data).copy_(data)
    tensors = list(buffer.split(size))
    folder = tempfile.mkdtemp(dir=parent)
    handle.sync_pwrite(tensors[0][:KIB], f"{folder}/warm-up")
    files = [f"{folder}/{index}.swp" for index in range(len(tensors))]
    figures = {
        "create": timed(handle, handle.async_pwrite, tensors, files),
        "overwrite": timed(handle, handle.async_pwrite, tensors, files),
    }
    buffer.zero_()
    figures["read"] = timed(handle, handle.async_pread, tensors, files)
    figures["read, one at a time"] = timed(handle, handle.sync_pread, tensors, files)
    # Not deleted yet: ext4 would step over these inodes each time the next runner creates a file.
    for file in files:
        os.truncate(file, 0)
    if not torch.equal(buffer, data):
        raise RuntimeError(f"{op.__name__} read back other bytes than it wrote")
    handle.free_cpu_locked_tensor(buffer)
    return figures


def main() -> None:
    args = make_parser(__doc__).parse_args()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, on the cores that the I/O needs.
    ops = {"DeepSpeed": AsyncIOBuilder().load(verbose=False), "Swapline": async_io}
    rows = []
    for name, size, count in CASES:
        data = torch.empty(size * count // 8, dtype=torch.int64).random_(-(2**63), None)
        with tempfile.TemporaryDirectory(dir=args.dir) as parent:
            runners = {
                who: functools.partial(race, op, data, size // 8, parent) for who, op in ops.items()
            }
            medians = interleave(runners, args.rounds)
        for action, theirs in medians["DeepSpeed"].items():
            ours = medians["Swapline"][action]
            figures = [f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"]
            rows.append([f"{count} x {name}", action, *figures])
    print_table(["Tensors", "Operation", "DeepSpeed, MiB/s", "Swapline, MiB/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
