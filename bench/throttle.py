#!/usr/bin/env python3
"""Runs a command with a drive held to fixed rates, so that timings repeat.

It needs root and the blkio controller of cgroup v1. Reads and writes are limited separately.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Rates(NamedTuple):
    read: int = 1_000_000_000
    write: int = 500_000_000


def whole_disk_of(directory: Path) -> str:
    device = directory.stat().st_dev
    node = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = node.parent if (node / "partition").exists() else node
    return (disk / "dev").read_text().strip()


@contextmanager
def own_cgroup(controller: str) -> Iterator[Path]:
    """Puts this process and its children into a new cgroup, and yields its folder."""
    memberships = [
        line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
    ]
    homes = [home for _, controllers, home in memberships if controller in controllers]
    if not homes:
        sys.exit(f"this needs the {controller} controller of cgroup v1")
    home = Path("/sys/fs/cgroup", controller, homes[0].lstrip("/"))
    group = Path(tempfile.mkdtemp(prefix="swapline-", dir=home))
    try:
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield group
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


@contextmanager
def throttled(limits: Mapping[Path, Rates]) -> Iterator[None]:
    """Limits this process and its children on the drives that hold the given directories."""
    with own_cgroup("blkio") as group:
        for directory, rates in limits.items():
            for direction, rate in rates._asdict().items():
                setting = group / f"blkio.throttle.{direction}_bps_device"
                setting.write_text(f"{whole_disk_of(directory)} {rate}")
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--read", type=int, default=Rates().read, help="bytes a second")
    parser.add_argument("--write", type=int, default=Rates().write, help="bytes a second")
    parser.add_argument("dir", type=Path, help="a directory on the drive")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with throttled({args.dir: Rates(args.read, args.write)}):
        return subprocess.run(args.command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
