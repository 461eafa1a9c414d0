"""fio at its best settings, as a rival."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import Figures, interleave, run_json

DIRECTIONS = ("write", "read")
ENGINES = ("io_uring", "libaio")
Settings = tuple[str, str, int, int]  # Engine, block size, depth and jobs.
LARGE_BLOCKS = list(itertools.product(ENGINES, ("1M", "4M"), (4, 32), (1, 2)))


def run_fio(file: Path, size: int, huge_pages: bool, direction: str, settings: Settings) -> float:
    engine, block, depth, jobs = settings
    report = run_json(
        *("env", f"GLIBC_TUNABLES=glibc.malloc.hugetlb={int(huge_pages)}"),
        *("fio", "--name=race", "--direct=1", "--group_reporting", "--output-format=json"),
        *(f"--filename={file}", f"--size={size // jobs}", f"--offset_increment={size // jobs}"),
        *(f"--rw={direction}", f"--ioengine={engine}", f"--bs={block}", f"--iodepth={depth}"),
        f"--numjobs={jobs}",
    )
    return float(report["jobs"][0][direction]["bw_bytes"])


def tune(rate: Callable[[Settings], float], candidates: Sequence[Settings]) -> Settings:
    """One run can be luck: fio overstates the sum of jobs that did not start together. So the
    leaders run again."""
    leaders = sorted(candidates, key=rate)[-4:]
    medians = interleave({"": lambda: {str(one): rate(one) for one in leaders}}, 3)[""]
    return max(leaders, key=lambda one: medians[str(one)])


def announce(best: object, huge_pages: bool) -> None:
    print(f"fio's best (engine, block, depth, jobs), huge pages {huge_pages}: {best}\n")


def reading(file: Path, size: int, huge_pages: bool) -> Callable[[], Figures]:
    """Times reads of `size` bytes from a file that exists."""
    rate = partial(run_fio, file, size >> 23 << 23, huge_pages, "read")
    best = tune(rate, LARGE_BLOCKS)
    announce(best, huge_pages)
    return lambda: {"seconds": size / rate(best)}


def on_new_files(
    directory: Path, size: int, candidates: Sequence[Settings], huge_pages: bool
) -> Callable[[], Figures]:
    """Measures both ways as the store is measured: on a new file that has been written once.
    Where a file lies can change its speed by a quarter, and a lasting one would keep its luck."""

    @contextmanager
    def new_file() -> Iterator[Callable[[str, Settings], float]]:
        with tempfile.TemporaryDirectory(dir=directory) as folder:
            rate = partial(run_fio, Path(folder) / "fio", size, huge_pages)
            rate("write", ("io_uring", "4M", 8, 1))
            yield rate

    with new_file() as trial:
        best = {way: tune(partial(trial, way), candidates) for way in DIRECTIONS}
    announce(best, huge_pages)

    def measure() -> Figures:
        with new_file() as rate:
            return {way: rate(way, best[way]) for way in DIRECTIONS}

    return measure
