#!/usr/bin/env python3
"""Races the store, checksums on and options at their defaults, against fio at its best settings."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from fio import DIRECTIONS, ENGINES, LARGE_BLOCKS, on_new_files
from harness import Figures, interleave, make_parser, print_table, run_json

import swapline


def run_store(args: argparse.Namespace, size: int, *options: str) -> Figures:
    command = (args.swapline, "bench", "io", "--json", "--mode=write,read", f"--dir={args.dir}")
    result = run_json(*command, f"--size={size}", *options)
    return {way: result[f"{way}_bytes_per_second"] for way in DIRECTIONS}


def run_python(args: argparse.Namespace, size: int, tensor_size: int) -> Figures:
    """Like the command line: batches of 16 MiB, on blocks that have been written before."""
    data = torch.randint(1 << 62, (size // 8,))
    out = torch.zeros_like(data)

    def batches(memory: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        named = [(str(index), one) for index, one in enumerate(memory.split(tensor_size // 8))]
        step = max(1, (16 << 20) // tensor_size)
        return [dict(named[at : at + step]) for at in range(0, len(named), step)]

    def rate(move: Callable[[dict[str, torch.Tensor]], swapline.Handle], of: torch.Tensor) -> float:
        ready = batches(of)
        start = time.perf_counter()
        for handle in [move(batch) for batch in ready]:
            handle.wait()
        return size / (time.perf_counter() - start)

    with swapline.Store(args.dir, durable=False) as store:
        rate(store.put_many, data)
        for name in store.ids():
            store.erase(name)
        rates = {"write": rate(store.put_many, data), "read": rate(store.get_many, out)}
    if not torch.equal(out, data):
        sys.exit("a tensor has come back changed")
    return rates


def race(runners: dict[str, Callable[[], Figures]], rounds: int) -> None:
    medians = interleave(runners, rounds)
    of_fio = [rate for name, rate in medians.items() if name.startswith("fio")]
    best = {way: max(rate[way] for rate in of_fio) for way in DIRECTIONS}
    rows = [
        [name] + [f"{rate[way] / 1e9:.2f} ({rate[way] / best[way]:.2f}x)" for way in DIRECTIONS]
        for name, rate in medians.items()
    ]
    print_table(["", "write, GB/s", "read, GB/s"], rows)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--backends", default="io_uring,libaio,threads")
    args = parser.parse_args()
    size = 2 << 30
    runners = {
        "fio": on_new_files(args.dir, size, LARGE_BLOCKS, huge_pages=False),
        # The store's tensors are on ordinary pages, but its own pool is on huge ones.
        "fio on huge pages": on_new_files(args.dir, size, LARGE_BLOCKS, huge_pages=True),
    }
    for backend in args.backends.split(","):
        runners[backend] = partial(run_store, args, size, f"--backend={backend}")
    runners["unaligned"] = partial(run_store, args, size, "--unaligned")
    runners["Python, one tensor"] = partial(run_python, args, size, size)
    race(runners, args.rounds)

    size = 16384 * (16 << 10)
    sweep = list(itertools.product(ENGINES, ("16k",), (32, 128, 256), (1, 2)))
    runners = {
        "fio": on_new_files(args.dir, size, sweep, huge_pages=False),
        "16 KiB tensors": partial(run_store, args, size, "--tensor-size=16KiB"),
        "16 KiB tensors, Python": partial(run_python, args, size, 16 << 10),
    }
    race(runners, args.rounds)


if __name__ == "__main__":
    main()
