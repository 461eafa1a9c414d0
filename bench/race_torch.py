#!/usr/bin/env python3
"""Races a step with all state cached against torch's fused AdamW on the same cores."""

import argparse
import os
import time
from functools import partial

import torch
from harness import Figures, interleave, make_parser, print_table, run_json

TENSORS = 6
ELEMENTS = 1 << 24
STEPS = 10


def run_torch(threads: int, checked: bool) -> Figures:
    torch.set_num_threads(threads)
    parameters = [torch.nn.Parameter(torch.randn(ELEMENTS)) for _ in range(TENSORS)]
    gradients = [torch.randn(ELEMENTS) for _ in range(TENSORS)]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer = torch.optim.AdamW(parameters, fused=True)
    optimizer.step()
    start = time.perf_counter()
    for _ in range(STEPS):
        if not checked or torch.nn.utils.get_total_norm(gradients).isfinite():
            optimizer.step()
    return {"rate": STEPS * TENSORS * ELEMENTS / (time.perf_counter() - start) / 1e9}


def run_swapline(args: argparse.Namespace, threads: int, *options: str) -> Figures:
    result = run_json(
        *(args.swapline, "bench", "step", "--json", f"--dir={args.dir}", "--memory=1400MiB"),
        *(f"--params={TENSORS * ELEMENTS}", f"--steps={STEPS}", f"--threads={threads}", *options),
    )
    return {"rate": 1 / result["ns_per_param"]}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    counts = sorted({1, len(os.sched_getaffinity(0))})
    columns = []
    for threads in counts:
        swapline = partial(run_swapline, args, threads)
        runners = {
            "torch, fp32, gradients unchecked": partial(run_torch, threads, False),
            "Swapline, fp32, gradients unchecked": partial(swapline, "--dtype=f32", "--unchecked"),
            "torch, fp32, with the norm": partial(run_torch, threads, True),
            "Swapline, fp32, with the norm (default)": partial(swapline, "--dtype=f32"),
            "Swapline, bf16 and fp32 master, with the norm": swapline,
        }
        columns.append(interleave(runners, args.rounds))
    rows = [[name, *(f"{column[name]['rate']:.2f}" for column in columns)] for name in columns[0]]
    print_table(["G parameters/s", *(f"{count} cores" for count in counts)], rows)


if __name__ == "__main__":
    main()
