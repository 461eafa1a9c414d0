#!/usr/bin/env python3
"""Races `swapline verify` against fio on the same file, and times `inspect` on 100,000 IDs."""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import fio
import torch
from harness import Figures, interleave, make_parser, print_table, run_json

import swapline

IDS = 100_000


def make_state(path: Path, parameters: int, count: int) -> None:
    """Three steps leave tiles with each length of log."""
    weights = [torch.nn.Parameter(one) for one in torch.randn(parameters, count).bfloat16()]
    named = [(f"blocks.{index}.mlp.weight", one) for index, one in enumerate(weights)]
    with swapline.optim.AdamW(named, path=path, memory="16MiB", resume=True) as optimizer:
        for _ in range(3):
            for one in weights:
                one.grad = one.detach()
            optimizer.step()
        optimizer.checkpoint().wait()


def make_tensors(path: Path, tensors: int, count: int) -> None:
    values = torch.randn(count)
    with swapline.Store(path) as store:
        store.put_many({f"blocks.{index}.mlp.weight": values for index in range(tensors)}).wait()


def time_command(*command: object) -> Figures:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return {"seconds": time.perf_counter() - start}


def race_verify(program: Path, store: Path, rounds: int) -> list[str]:
    size = run_json(program, "verify", store, "--json")["bytes_checked"]
    # A copy has no unwritten blocks, which fio would read without touching the drive.
    run_json(program, "checkpoints", store, "--copy-to", store.with_name("copy"), "--json")
    file = store.with_name("copy") / "swapline.data"
    medians = interleave(
        {
            "fio": fio.reading(file, size, huge_pages=False),
            "huge": fio.reading(file, size, huge_pages=True),
            "verify": partial(time_command, program, "verify", store),
        },
        rounds,
    )
    rate = {name: size / figures["seconds"] / 1e9 for name, figures in medians.items()}
    rivals = [f"{rate[name]:.2f} ({rate['verify'] / rate[name]:.2f}x)" for name in ("fio", "huge")]
    return [f"{size / 1e9:.1f} GB", f"{rate['verify']:.2f}", *rivals]


def time_inspect(program: Path, store: Path, rounds: int) -> list[str]:
    forms = {"table": (), "json": ("--json",), "one": ("blocks.777.mlp.weight",)}
    inspect = partial(time_command, program, "inspect", store)
    medians = interleave({name: partial(inspect, *rest) for name, rest in forms.items()}, rounds)
    return [f"{figures['seconds']:.3f} s" for figures in medians.values()]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=("verify", "inspect"))
    args = parser.parse_args()
    races = {
        "verify": (
            race_verify,
            ["data", "verify, GB/s", "fio", "fio on huge pages"],
            {"state": (make_state, 20, 10**7), "tensors": (make_tensors, 48, 1 << 24)},
        ),
        "inspect": (
            time_inspect,
            ["table", "--json", "one ID"],
            {"parameters": (make_state, IDS, 64), "tensors": (make_tensors, IDS, 64)},
        ),
    }
    for command, (race, heading, stores) in races.items():
        if args.only not in (None, command):
            continue
        rows = []
        for name, (make, ids, count) in stores.items():
            with tempfile.TemporaryDirectory(dir=args.dir) as folder:
                make(Path(folder) / "store", ids, count)
                rows.append([name, *race(args.swapline, Path(folder) / "store", args.rounds)])
        print_table([command, *heading], rows)


if __name__ == "__main__":
    main()
