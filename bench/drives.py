#!/usr/bin/env python3
"""Times one drive, two equal ones and two unequal ones, made of rate-limited loop devices."""

import argparse
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from harness import Figures, interleave, make_parser, print_table, run_json
from loop_drive import loop_drive
from throttle import Rates, throttled

import swapline


def read_what_was_put_singly(directories: list[Path]) -> float:
    data = np.random.default_rng().integers(256, size=(1024, 1 << 20), dtype=np.uint8)
    tensors = {str(index): row for index, row in enumerate(data)}
    with swapline.Store(directories, durable=False) as store:
        for name, tensor in tensors.items():
            store.put(name, tensor).wait()
        start = time.perf_counter()
        store.get_many(tensors).wait()
        return data.nbytes / (time.perf_counter() - start)


def measure(args: argparse.Namespace, limits: Mapping[Path, Rates]) -> Figures:
    directories = [f"--dir={directory}" for directory in limits]
    bench = (args.swapline, "bench")
    with throttled(limits):
        io = run_json(*bench, "io", "--json", "--mode=write,read", "--size=1GiB", *directories)
        step = run_json(*bench, "step", "--json", "--params=50M", "--memory=64MiB", *directories)
        singly = read_what_was_put_singly(list(limits))
    return {
        "write, MB/s": io["write_bytes_per_second"] / 1e6,
        "read, MB/s": io["read_bytes_per_second"] / 1e6,
        "read after single puts, MB/s": singly / 1e6,
        "AdamW, M parameters/s": 1e3 / step["ns_per_param"],
    }


def main() -> None:
    args = make_parser(__doc__).parse_args()
    fast, slow = Rates(600_000_000, 300_000_000), Rates(200_000_000, 100_000_000)
    with loop_drive(args.dir) as first, loop_drive(args.dir) as second:
        cases = {
            "one drive": {first: fast},
            "two": {first: fast, second: fast},
            "one, and one a third as fast": {first: fast, second: slow},
        }
        runners = {name: partial(measure, args, limits) for name, limits in cases.items()}
        medians = interleave(runners, args.rounds)
    one = medians["one drive"]
    rows = [
        [name, *(f"{rate[key]:.0f} ({rate[key] / one[key]:.2f}x)" for key in one)]
        for name, rate in medians.items()
    ]
    print_table(["", *one], rows)


if __name__ == "__main__":
    main()
