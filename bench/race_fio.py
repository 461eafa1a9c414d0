#!/usr/bin/env python3
"""Races the store, checksums on and options at their defaults, against fio at its best settings."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean, stdev

import torch
from fio import DIRECTIONS, ENGINES, LARGE_BLOCKS, on_new_files
from harness import Figures, make_parser, print_table, run_json, take_turns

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


def compare(rates: Sequence[float], rivals: Sequence[float]) -> str:
    """A disk may flip between two speeds, and a median with it, so these are geometric means."""
    cell = f"{geometric_mean(rates) / 1e9:.2f}"
    if rates is rivals:
        return cell
    ratios = [rate / rival for rate, rival in zip(rates, rivals, strict=True)]
    ratio = geometric_mean(ratios)
    spread = stdev(map(math.log, ratios)) if len(ratios) > 1 else math.inf
    return f"{cell} ({ratio:.2f} ± {ratio * spread / math.sqrt(len(ratios)):.2f})"


def race(runners: dict[str, Callable[[], Figures]], rounds: int) -> None:
    samples = take_turns(runners, rounds)
    columns = []
    for way in DIRECTIONS:
        rates = {name: [run[way] for run in runs] for name, runs in samples.items()}
        best = max((rates[name] for name in rates if name.startswith("fio")), key=geometric_mean)
        columns.append([compare(one, best) for one in rates.values()])
    print_table(["", "write, GB/s", "read, GB/s"], list(zip(runners, *columns, strict=True)))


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
