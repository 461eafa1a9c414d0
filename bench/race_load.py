#!/usr/bin/env python3
"""Races loading and saving a checkpoint against the safetensors package, and against fio."""

import mmap
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import fio
import torch
from harness import Figures, interleave, make_parser, print_table, run_json
from safetensors.torch import load_file, save_file

import swapline
from swapline._core import parse_size

Weights = dict[str, torch.Tensor]
Runners = Mapping[str, Callable[[], Figures]]
RIVAL = "safetensors"


def transformer(size: int, width: int = 2048) -> Weights:
    shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    weights = {}
    for layer in range(max(1, size // (24 * width**2))):
        for name, (rows, columns) in shapes.items():
            bits = torch.randint(1 << 62, (rows * width, columns * width // 4))
            weights[f"{layer}.{name}.weight"] = bits.view(torch.bfloat16)
            weights[f"{layer}.{name}.bias"] = torch.randn(rows * width).bfloat16()
    return weights


def timed(action: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - start
    del result  # Freeing it is not part of the time.
    return {"seconds": seconds}


def load_and_touch(file: Path) -> Weights:
    """load_file may only map the file, so this reads one byte of each page."""
    weights = load_file(file)
    for tensor in weights.values():
        if tensor.nbytes > 4096:
            tensor.view(-1).view(torch.uint8)[::4096].max()
    return weights


def save_and_sync(weights: Weights, file: Path) -> None:
    save_file(weights, file)
    with file.open("rb") as saved:
        os.fsync(saved.fileno())


def wake_memory(size: int) -> None:
    """A virtual machine may hand idle memory back to its host. Whoever touches it next would pay
    up to eighty times the usual price, so it is touched before each turn."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def with_cache(file: Path, warm: bool, runner: Callable[[], Figures]) -> Figures:
    with file.open("rb", buffering=0) as opened:
        if warm:
            while opened.read(1 << 20):
                pass
        else:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    wake_memory(2 * file.stat().st_size)
    return runner()


def report(title: str, size: int, runners: Runners, rounds: int) -> None:
    seconds = {name: row["seconds"] for name, row in interleave(runners, rounds).items()}
    rivals = [name for name in (RIVAL, "fio") if name in seconds]
    rows = [
        [name, f"{taken:.3f}", f"{size / taken / 1e9:.2f}"]
        + [f"{seconds[rival] / taken:.2f}x" for rival in rivals]
        for name, taken in seconds.items()
    ]
    print_table([title, "seconds", "GB/s", *(f"speed against {one}" for one in rivals)], rows)


def race(title: str, file: Path, weights: Weights, program: Path, rounds: int) -> None:
    size = sum(tensor.nbytes for tensor in weights.values())
    savers = {
        "Python": partial(timed, lambda: swapline.save_checkpoint(file, weights)),
        RIVAL: partial(timed, lambda: save_and_sync(weights, file)),
    }
    report(f"{title}, saved and synced", size, savers, rounds)
    save_and_sync(weights, file)  # Both load the file that the rival wrote.
    weights.clear()

    loaders: dict[str, Callable[[], Figures]] = {
        RIVAL: partial(timed, lambda: load_and_touch(file)),
        "Python": partial(timed, lambda: swapline.load_checkpoint(file)),
        "C++": partial(run_json, program, file),
    }
    for warm in (False, True):
        runners = {name: partial(with_cache, file, warm, one) for name, one in loaders.items()}
        if not warm and size > 1 << 27:
            for name, huge_pages in (("fio", False), ("fio on huge pages", True)):
                runners[name] = partial(with_cache, file, warm, fio.reading(file, size, huge_pages))
        report(f"{title}, {'warm' if warm else 'cold'}", size, runners, rounds)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=parse_size, default="2GiB")
    args = parser.parse_args()
    program = args.swapline.with_name("time_load")
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        file = Path(folder) / "model.safetensors"
        race("A transformer", file, transformer(args.size), program, args.rounds)
        tiny = {f"experts.{index}.scale": torch.randn(256) for index in range(20_000)}
        race("20,000 tensors of 1 KiB", file, tiny, program, args.rounds)


if __name__ == "__main__":
    main()
