"""What the comparison scripts share."""

import argparse
import json
import random
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

DEFAULT_PROGRAM = Path(__file__).resolve().parent.parent / "build/bin/swapline"

Figures = Mapping[str, float]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", type=Path, required=True, help="a directory on the drive")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--swapline", type=Path, default=DEFAULT_PROGRAM)
    return parser


def run_json(*command: object) -> dict[str, Any]:
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    result: dict[str, Any] = json.loads(output)
    return result


def take_turns(
    runners: Mapping[str, Callable[[], Figures]], rounds: int
) -> dict[str, list[Figures]]:
    """Each runner's figures in each round. They take turns, since a disk's speed drifts, and in a
    new order each round, so that none always inherits what another leaves behind."""
    samples: dict[str, list[Figures]] = {name: [] for name in runners}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(runners), len(runners)):
            samples[name].append(runners[name]())
    return samples


def interleave(
    runners: Mapping[str, Callable[[], Figures]], rounds: int
) -> dict[str, dict[str, float]]:
    """Each runner's median figures."""
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in take_turns(runners, rounds).items()
    }


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)
