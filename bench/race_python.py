#!/usr/bin/env python3
"""Compares a step from Python with the same step from C++, and peak memory with torch's AdamW."""

import argparse
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from harness import Figures, interleave, make_parser, print_table, run_json
from throttle import Rates, throttled

import swapline

WARMUP_STEPS = 4
BLOCK = (768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768)
GPT2 = (50257 * 768, 1024 * 768, *BLOCK * 12, 768, 768)
MODELS = {  # The elements of each tensor, the budget, and the steps to time.
    "GPT-2": (GPT2, "64MiB", 4),
    "5,000 of 10,000 elements": ((10_000,) * 5000, "32MiB", 8),
    "5,000 of 1,000 elements": ((1000,) * 5000, "16MiB", 40),
}


def make_parameters(counts: Sequence[int], dtype: torch.dtype) -> list[torch.nn.Parameter]:
    parameters = [torch.nn.Parameter(torch.rand(count, dtype=dtype)) for count in counts]
    for parameter in parameters:
        parameter.grad = torch.rand_like(parameter)
    return parameters


def from_python(directory: Path, counts: Sequence[int], memory: str, steps: int) -> Figures:
    parameters = make_parameters(counts, torch.bfloat16)
    with swapline.optim.AdamW(parameters, path=directory, memory=memory) as optimizer:
        for _ in range(WARMUP_STEPS):
            optimizer.step()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.step()
        return {"seconds": (time.perf_counter() - start) / steps}


def from_cpp(args: argparse.Namespace, counts: Sequence[int], memory: str, steps: int) -> Figures:
    result = run_json(
        *(args.swapline, "bench", "step", "--json", f"--dir={args.dir}", f"--memory={memory}"),
        *(f"--steps={steps}", f"--tensor-counts={','.join(map(str, counts))}"),
    )
    return {"seconds": result["step_seconds"]}


def peak_bytes(directory: Path | None) -> int:
    parameters = make_parameters(GPT2, torch.float32)
    optimizer: torch.optim.Optimizer = (
        swapline.optim.AdamW(parameters, path=directory, memory="64MiB")
        if directory
        else torch.optim.AdamW(parameters, fused=True)
    )
    for _ in range(2):
        optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--throttle", action="store_true", help="to 1000 MB/s read, 500 write")
    args = parser.parse_args()
    peaks = []
    for directory in (None, args.dir):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
            peaks.append(fresh_process.submit(peak_bytes, directory).result())
    figures = [f"{size / 1e6:.0f}" for size in (8 * sum(GPT2), *peaks)]
    print_table(["fp32 GPT-2's state, MB", "peak with torch", "peak with 64 MiB"], [figures])

    rows = []
    with throttled({args.dir: Rates()}) if args.throttle else nullcontext():
        for name, model in MODELS.items():
            runners = {
                "C++": partial(from_cpp, args, *model),
                "Python": partial(from_python, args.dir, *model),
            }
            cpp, python = (one["seconds"] for one in interleave(runners, args.rounds).values())
            rows.append([name, f"{cpp * 1e3:.1f}", f"{python * 1e3:.1f}", f"{python / cpp:.3f}"])
    print_table(["", "C++, ms", "Python, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
