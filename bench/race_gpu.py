#!/usr/bin/env python3
"""Races Swapline against its peers with the model on a GPU, and the drive at its own speed."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import contestants as kinds
import fio
import race_fio
import race_load
import torch
from contestants import Case, Lane, deepspeeds_best
from harness import Figures, interleave, make_parser, print_table
from safetensors.torch import load_file
from synthetic import Pace, build, finish, loss_of

import swapline

ALONE, PLAIN, HIDDEN = "The passes alone", "Swapline", "Swapline, overlap"
ENTRANTS = {
    ALONE: kinds.Contestant,
    "DeepSpeed, tuned": kinds.TunedDeepSpeed,
    "DeepSpeed, defaults": kinds.DeepSpeed,
    PLAIN: kinds.Swapline,
    "Swapline, compact": kinds.Compact,
    HIDDEN: kinds.Overlapped,
}


def time_both_ways(size: int, write: Callable[[], object], read: Callable[[], object]) -> Figures:
    rates = {}
    for way, move in (("write", write), ("read", read)):
        torch.cuda.synchronize()
        rates[way] = size / race_load.timed(move)["seconds"]
    return rates


def round_trip(directory: Path, tensor: torch.Tensor, memory: str) -> Figures:
    out = torch.zeros_like(tensor)
    with swapline.Store(directory, memory=memory, durable=False) as store:
        store.put("t", tensor).wait()  # So that the timed run writes no new blocks.
        store.erase("t")
        rates = time_both_ways(
            tensor.nbytes, lambda: store.put("t", tensor).wait(), lambda: store.get("t", out).wait()
        )
    if not torch.equal(out, tensor):
        sys.exit("a tensor has come back changed")
    return rates


def race_io(args: argparse.Namespace) -> None:
    size = 2 << 30
    on_gpu = torch.randint(1 << 62, (size // 8,), device="cuda")
    pinned = torch.empty_like(on_gpu, device="cpu", pin_memory=True)
    shapes = [("1M", 32, 1), ("4M", 8, 1), ("4M", 32, 1), ("1M", 4, 4)]
    sweep = [("io_uring", *shape) for shape in shapes]
    runners: dict[str, Callable[[], Figures]] = {
        "fio on huge pages": fio.on_new_files(args.dir, size, sweep, huge_pages=True),
        "Host memory": partial(round_trip, args.dir, on_gpu.cpu(), "256MiB"),
        "GPU memory": partial(round_trip, args.dir, on_gpu, "256MiB"),
        "GPU memory, in a budget of 64 MiB": partial(round_trip, args.dir, on_gpu, "64MiB"),
        "The bus alone": partial(
            time_both_ways, size, partial(pinned.copy_, on_gpu), partial(on_gpu.copy_, pinned)
        ),
    }
    race_fio.race(runners, args.rounds)


def race_steps(args: argparse.Namespace) -> None:
    case = Case("transformer", 200_000_000, "cuda")
    with ExitStack() as stack, ThreadPoolExecutor(len(ENTRANTS)) as starters:
        started = starters.map(lambda kind: Lane(kind, case, args.dir), ENTRANTS.values())
        lanes = {
            name: stack.enter_context(closing(lane))
            for name, lane in zip(ENTRANTS, started, strict=True)
        }
        steps = interleave({name: lane.runner() for name, lane in lanes.items()}, 2 + args.rounds)
        if lanes[PLAIN].runner("digest")() != lanes[HIDDEN].runner("digest")():
            sys.exit("overlap has changed the weights")
        forward = steps[PLAIN]["step"]
        runners = {
            name: lane.runner(forward_seconds=forward, warm=name == HIDDEN)
            for name, lane in lanes.items()
        }
        whole = interleave(runners, args.rounds)

    passes = whole[ALONE]["iteration"]
    their_step, their_rest = (
        deepspeeds_best(steps, "step"),
        deepspeeds_best(whole, "iteration") - passes,
    )
    rows = [[ALONE, "", "", f"{passes:.2f}", ""]]
    for name in list(ENTRANTS)[1:]:
        step, beyond = steps[name]["step"], whole[name]["iteration"] - passes
        rows.append(
            [
                name,
                "" if name == HIDDEN else f"{step:.2f} ({their_step / step:.1f}x)",
                "" if name == HIDDEN else f"{steps[name]['cpu_ns']:.1f}",
                f"{whole[name]['iteration']:.2f}",
                f"{beyond:.2f} ({beyond / their_rest:.1%})",
            ]
        )
    print_table(["200M, transformer", "Step", "CPU", "Iteration", "Beyond compute"], rows)


def race_activations(args: argparse.Namespace) -> None:
    model = build("transformer", 200_000_000, torch.bfloat16, "cuda")
    Pace.tokens = 4096

    def passes(saving: torch.autograd.graph.saved_tensors_hooks | ExitStack) -> Figures:
        start = finish()
        with saving:
            loss = loss_of(model)
        held = torch.cuda.memory_allocated()
        loss.backward()
        model.zero_grad()
        return {"seconds": finish() - start, "held": held}

    offload = partial(swapline.offload_activations, args.dir)
    runners = {
        "torch, on the GPU": partial(passes, ExitStack()),
        "torch, in pinned RAM": partial(passes, torch.autograd.graph.save_on_cpu(pin_memory=True)),
        "Swapline, all in 2 GiB": partial(passes, offload(memory="2GiB")),
        "Swapline, through 256 MiB": partial(passes, offload()),
    }
    interleave(runners, 1)
    rows = [
        [name, f"{one['seconds']:.3f}", f"{one['held'] / 1e6:.0f}"]
        for name, one in interleave(runners, args.rounds).items()
    ]
    print_table(["Activations", "Both passes, s", "On the GPU between them, MB"], rows)


def race_loading(args: argparse.Namespace) -> None:
    weights = race_load.transformer(1 << 30)
    size = sum(tensor.nbytes for tensor in weights.values())
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        file = Path(folder) / "model.safetensors"
        weights = {name: tensor.cuda() for name, tensor in weights.items()}
        savers = {
            "Python": partial(race_load.timed, lambda: swapline.save_checkpoint(file, weights)),
            race_load.RIVAL: partial(
                race_load.timed, lambda: race_load.save_and_sync(weights, file)
            ),
        }
        race_load.report("From the GPU, saved and synced", size, savers, args.rounds)
        loaders = {
            race_load.RIVAL: partial(load_file, file, device="cuda"),
            "Python": partial(swapline.load_checkpoint, file, place="device"),
        }
        for warm in (False, True):
            runners = {
                name: partial(race_load.with_cache, file, warm, partial(race_load.timed, load))
                for name, load in loaders.items()
            }
            title = f"To the GPU, {'warm' if warm else 'cold'}"
            race_load.report(title, size, runners, args.rounds)


SECTIONS = {
    "io": race_io,
    "step": race_steps,
    "activations": race_activations,
    "load": race_loading,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    args = parser.parse_args()
    for name in args.only:
        SECTIONS[name](args)


if __name__ == "__main__":
    main()
