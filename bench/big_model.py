#!/usr/bin/env python3
"""Trains train_lm with everything on disk and all ranks together held to 1.5 GiB. It needs root."""

import json
import statistics
import subprocess
import tempfile

from harness import make_parser, print_table
from throttle import own_cgroup

from swapline._core import parse_size

WARMUP_STEPS = 4  # Until the logs are as long as they will get.
TIMED_STEPS = 3


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--params", type=float, default=1e9)
    parser.add_argument("--limit", type=parse_size, default="1.5GiB")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    rows = []
    for ranks in args.ranks:
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
        with own_cgroup("memory") as group, tempfile.TemporaryDirectory(dir=args.dir) as folder:
            (group / "memory.limit_in_bytes").write_text(str(args.limit))
            command = [*launcher, str(args.swapline.with_name("train_lm")), "--json", "--batch=16"]
            command += [f"--text={__file__}", f"--dir={folder}", f"--params={args.params:.0f}"]
            command += ["--weights=nvme", f"--steps={WARMUP_STEPS + TIMED_STEPS}"]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            peak = int((group / "memory.max_usage_in_bytes").read_text())
        steps = [json.loads(line) for line in output.splitlines()][WARMUP_STEPS:]
        read, written, seconds = (
            statistics.mean(step[key] for step in steps)
            for key in ("bytes_read", "bytes_written", "seconds")
        )
        traffic = [f"{size / args.params:.1f}" for size in (read, written, read + written)]
        rows.append([str(ranks), f"{peak / 2**20:.0f}", *traffic, f"{seconds:.1f}"])
    print_table(["Ranks", "Peak, MiB", "Read", "Written", "Both", "Iteration, s"], rows)


if __name__ == "__main__":
    main()
