#!/usr/bin/env python3
"""Races Swapline against its peers in interleaved runs. The limited disk needs root."""

import argparse
import io
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import contestants as kinds
import report
import savers
from contestants import Case, Contestant, Lane, deepspeeds_best
from harness import Figures, interleave, make_parser, print_table, run_json
from throttle import Rates, throttled

DISKS = {"limited": True, "unlimited": False}
TUNED = "DeepSpeed, tuned"
IN_RAM = "torch fused, fp32 in RAM"
HEADLINE = Case("transformer", 200_000_000)
ON_DISK = {
    TUNED: kinds.TunedDeepSpeed,
    "Swapline": kinds.Swapline,
    "Swapline, compact": kinds.Compact,
}
# These two need more than a machine of 24 GiB has for a billion parameters.
HUNGRY = {"DeepSpeed, defaults": kinds.DeepSpeed, IN_RAM: kinds.TorchInRam}


@contextmanager
def lanes_of(
    entrants: Mapping[str, type[Contestant]], case: Case, directory: Path
) -> Iterator[dict[str, Lane]]:
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(closing(Lane(kind, case, directory)))
            for name, kind in entrants.items()
        }


def from_cpp(args: argparse.Namespace, case: Case, state: str, limited: bool) -> Figures:
    with throttled({args.dir: Rates()}) if limited else nullcontext():
        result = run_json(
            *(args.swapline, "bench", "step", "--json", f"--dir={args.dir}", "--steps=3"),
            *(f"--params={case.count}", f"--memory={case.budget(state)}", f"--state={state}"),
        )
    return {
        "step": result["step_seconds"],
        "cpu_ns": result["cpu_ns_per_param"],
        "read": result["read_bytes_per_param"],
        "written": result["written_bytes_per_param"],
        "peak": result["peak_resident_bytes"],
    }


def run_heat(
    entrants: Mapping[str, type[Contestant]], case: Case, args: argparse.Namespace
) -> dict[str, dict[str, dict[str, float]]]:
    with lanes_of(entrants, case, args.dir) as lanes:
        for lane in lanes.values():  # Until logs and files have their steady size.
            interleave({"": lane.runner()}, 2)
        results = {}
        for disk, limited in DISKS.items():
            runners = {  # A limited drive hides cold pages, from those that use it.
                name: lane.runner(limited=limited, warm=not limited or name == IN_RAM)
                for name, lane in lanes.items()
            }
            for state in ("exact", "compact") if case.shape == "uniform" else ():
                runners[f"Swapline C++, {state}"] = partial(from_cpp, args, case, state, limited)
            results[disk] = interleave(runners, args.rounds)
        return results


def race_steps(case: Case, args: argparse.Namespace) -> None:
    # A billion parameters fit into 24 GiB for only one entrant at a time.
    is_large = case.count > 500_000_000
    heats = [{name: kind} for name, kind in ON_DISK.items()] if is_large else [ON_DISK | HUNGRY]
    finished = [run_heat(heat, case, args) for heat in heats]
    results = {disk: {k: v for one in finished for k, v in one[disk].items()} for disk in DISKS}

    rows = []
    for name, free in results["unlimited"].items():
        steps = [
            f"{one[name]['step']:.3g} ({deepspeeds_best(one, 'step') / one[name]['step']:.1f}x)"
            for one in results.values()
        ]
        whole = (
            " / ".join(f"{one[name]['iteration']:.3g}" for one in results.values())
            if "iteration" in free
            else ""
        )
        setup = f"{free['setup']:.1f}" if "setup" in free else ""
        traffic = f"{free['read']:.1f} / {free['written']:.1f}"
        rows.append(
            [
                name,
                *steps,
                whole,
                f"{free['cpu_ns']:.1f}",
                traffic,
                setup,
                f"{free['peak'] / 1e9:.1f}",
            ]
        )
    title = f"{case.count / 1e6:.0f}M, {case.shape}"
    print_table(
        [
            title,
            "Step, limited",
            "Step, unlimited",
            "Iteration",
            "CPU",
            "Read / written",
            "Set-up",
            "Peak",
        ],
        rows,
    )
    if args.publish and case == HEADLINE:
        panels = {
            f"{title}, {disk} disk": {name: one["step"] for name, one in figures.items()}
            for disk, figures in results.items()
        }
        report.draw_bars("race", panels, "seconds a step")


def race_overlap(args: argparse.Namespace) -> None:
    alone, plain, hidden = "The passes alone", "Swapline", "Swapline, overlap"
    entrants = {
        alone: Contestant,
        TUNED: kinds.TunedDeepSpeed,
        plain: kinds.Swapline,
        hidden: kinds.Overlapped,
    }
    with lanes_of(entrants, HEADLINE, args.dir) as lanes:
        for _ in range(3):
            step, _ = (lanes[name].runner("iterate", True)()["step"] for name in (plain, hidden))
        if lanes[plain].runner("digest")() != lanes[hidden].runner("digest")():
            sys.exit("overlap has changed the weights")
        tokens = 1024
        for _ in range(2):
            tokens = (
                round(
                    tokens * step / lanes[alone].runner(tokens=tokens, warm=True)()["forward"] / 64
                )
                * 64
            )
        results = {}
        for label, pace in {
            "a timed wait": {"forward_seconds": step},
            "real compute": {"tokens": tokens},
        }.items():
            runners = {
                name: lane.runner(limited=True, warm=name in (alone, hidden), **pace)
                for name, lane in lanes.items()
            }
            results[label] = interleave(runners, args.rounds)

    rows = []
    for name in entrants:
        rows.append([name])
        for figures in results.values():
            beyond, theirs = (
                figures[one]["iteration"] - figures[alone]["iteration"] for one in (name, TUNED)
            )
            rows[-1] += [
                f"{figures[name]['iteration']:.2f}",
                "" if name == alone else f"{beyond:.2f} ({beyond / theirs:.1%})",
            ]
    print_table(
        ["", *(cell for label in results for cell in (f"Iteration, {label}", "Beyond compute"))],
        rows,
    )
    forwards = " and ".join(f"{one[alone]['forward']:.2f} s" for one in results.values())
    print(f"The step alone takes {step:.2f} s, and the forward passes {forwards}.")


def race_checkpoints(args: argparse.Namespace) -> None:
    entrants = {
        "torch.save": savers.TorchSave,
        "Swapline": savers.Saving,
        "Swapline, compact": savers.SavingCompact,
    }
    rows = []
    with lanes_of(entrants, HEADLINE, args.dir) as lanes:
        for disk, limited in DISKS.items():
            results = interleave(
                {name: lane.runner("save", limited) for name, lane in lanes.items()}, args.rounds
            )
            for name, one in results.items():
                share = results["torch.save"]["blocked"] / one["blocked"]
                blocked = f"{one['blocked']:.3g} (1/{share:.0f})"
                rows.append(
                    [
                        f"{name}, {disk}",
                        blocked,
                        f"{one['durable']:.3g}",
                        f"{one['written']:.1f}",
                        f"{one['resume']:.3g}",
                    ]
                )
    print_table(["", "Training is blocked", "Until durable", "Written", "Resume"], rows)


def race_activations(args: argparse.Namespace) -> None:
    with lanes_of({"": savers.Activations}, Case("transformer", 10_000_000), args.dir) as lanes:
        passes = partial(lanes[""].runner, "passes", tokens=8192)
        runners = {"torch, in RAM": passes(offloads=False)}
        runners |= {
            f"Swapline, {disk}": passes(limited, offloads=True) for disk, limited in DISKS.items()
        }
        results = interleave(runners, args.rounds)
    rows = [
        [name, f"{one['seconds']:.2f}", f"{one['written'] / 1e6:.0f}"]
        for name, one in results.items()
    ]
    print_table(["", "Both passes, s", "Written, MB"], rows)


def run_script(name: str, args: argparse.Namespace) -> None:
    command = [sys.executable, str(Path(__file__).with_name(name)), f"--dir={args.dir}"]
    command += [f"--rounds={args.rounds}", f"--swapline={args.swapline}"]
    print(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    "step-200M": partial(race_steps, HEADLINE),
    "step-uniform": partial(race_steps, Case("uniform", 200_000_000)),
    "step-10M": partial(race_steps, Case("transformer", 10_000_000)),
    "step-1B": partial(race_steps, Case("transformer", 1_000_000_000)),
    "overlap": race_overlap,
    "checkpoints": race_checkpoints,
    "activations": race_activations,
    "load": partial(run_script, "race_load.py"),
    "fio": partial(run_script, "race_fio.py"),
    "latency": partial(run_script, "race_latency.py"),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    args = parser.parse_args()
    for name in args.only:
        with redirect_stdout(io.StringIO()) as tables:
            SECTIONS[name](args)
        print(tables.getvalue(), flush=True)
        if args.publish:
            report.publish(name, tables.getvalue())


if __name__ == "__main__":
    main()
