#!/usr/bin/env python3
"""Races every kind of transfer against fio, on drives that are slow to answer. It needs root."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from fio import DIRECTIONS, run_fio
from harness import Figures, interleave, make_parser, print_table, run_json
from loop_drive import distant_drive
from race_fio import run_store
from race_load import timed, transformer, wake_memory
from race_verify import make_tensors, time_command

import swapline
from swapline._core import ActivationOffload

SIZE = 1 << 30


def rate_of(action: Callable[[], object], size: int = SIZE) -> float:
    return size / timed(action)["seconds"]


def simulated_gpu(args: argparse.Namespace, budget: int) -> Figures:
    program = args.swapline.with_name("swapline_bench")
    chosen = f"--benchmark_filter=simulated_gpu.*MiB:{budget}/"
    report = run_json("env", f"--chdir={args.dir}", program, chosen, "--benchmark_format=json")
    return {way: report["benchmarks"][0][way] for way in DIRECTIONS}


def step(args: argparse.Namespace) -> Figures:
    command = (args.swapline, "bench", "step", "--json", "--params=200M", "--steps=3")
    result = run_json(*command, f"--dir={args.dir}")
    moved = result["read_bytes_per_param"] + result["written_bytes_per_param"]
    return {"read": 1e9 * moved / result["ns_per_param"]}


def in_folder(args: argparse.Namespace, run: Callable[[Path], Figures]) -> Figures:
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        return run(Path(folder))


def fio(folder: Path) -> Figures:
    return {
        way: run_fio(folder / "fio", SIZE, True, way, ("io_uring", "4M", 32, 1))
        for way in DIRECTIONS
    }


def plain_file(folder: Path) -> Figures:
    data, files = torch.randint(1 << 62, (SIZE // 8,)), swapline.FileIo()
    return {
        "write": rate_of(lambda: files.write(folder / "file", data).wait()),
        "read": rate_of(lambda: files.read(folder / "file", data).wait()),
    }


def safetensors(folder: Path) -> Figures:
    weights = transformer(SIZE)
    size = sum(tensor.nbytes for tensor in weights.values())
    written = rate_of(partial(swapline.save_checkpoint, folder / "model", weights), size)
    wake_memory(2 * SIZE)
    read = rate_of(partial(swapline.load_checkpoint, folder / "model"), size)
    return {"write": written, "read": read}


def activations(folder: Path) -> Figures:
    one = torch.randint(1 << 62, (1 << 20,))
    offload, count = ActivationOffload(folder, "256MiB"), SIZE // one.nbytes
    saved = [offload.save(one, 0) for _ in range(count)]  # So that the file has its size.
    saved.clear()

    def disk_rate(counter: str, action: Callable[[], object]) -> float:
        before = offload.stats()[counter]
        seconds = timed(lambda: [action() for _ in range(count)])["seconds"]
        return float(offload.stats()[counter] - before) / seconds

    return {
        "write": disk_rate("bytes_written", lambda: saved.append(offload.save(one, 0))),
        "read": disk_rate("bytes_read", lambda: offload.load(saved.pop(), one, 0)),
    }


def verify(program: Path, folder: Path) -> Figures:
    make_tensors(folder, 16, SIZE // 64)
    return {"read": SIZE / time_command(program, "verify", folder)["seconds"]}


def race(args: argparse.Namespace) -> dict[str, str]:
    medians = interleave(
        {
            "fio": partial(in_folder, args, fio),
            "Large tensors": partial(run_store, args, SIZE),
            "16 KiB tensors": partial(run_store, args, SIZE, "--tensor-size=16KiB"),
            "Simulated GPU": partial(simulated_gpu, args, 256),
            "Simulated GPU, a budget of 64 MiB": partial(simulated_gpu, args, 64),
            "The step, both ways together": partial(step, args),
            "`FileIo`": partial(in_folder, args, plain_file),
            "Safetensors": partial(in_folder, args, safetensors),
            "Activations": partial(in_folder, args, activations),
            "`verify`": partial(in_folder, args, partial(verify, args.swapline)),
        },
        args.rounds,
    )
    best = medians.pop("fio")
    return {"fio, GB/s": " / ".join(f"{rate / 1e9:.2f}" for rate in best.values())} | {
        name: " / ".join(f"{rate / best[way]:.2f}x" for way, rate in rates.items())
        for name, rates in medians.items()
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rate", type=float, default=1e9, help="bytes a second")
    parser.add_argument("--latencies", type=float, nargs="+", default=[5, 16], help="ms")
    args = parser.parse_args()
    serve = partial(distant_drive, args.dir, args.swapline.with_name("distant_drive"), args.rate)
    columns = []
    for latency in args.latencies:
        with serve(latency / 1e3) as args.dir:
            columns.append(race(args))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(["Write / read", *(f"{latency:g} ms" for latency in args.latencies)], rows)


if __name__ == "__main__":
    main()
