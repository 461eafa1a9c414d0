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


def logged_seconds(folder: Path) -> float:
    """From the start of the first request of any job to the end of the last."""
    rows = [row for log in folder.glob("*_lat.*") for row in log.read_text().splitlines()]
    requests = [[int(field) for field in row.split(",")[:2]] for row in rows]
    first = min(end_ms / 1e3 - latency_ns / 1e9 for end_ms, latency_ns in requests)
    return max(end_ms / 1e3 for end_ms, _ in requests) - first


def run_fio(file: Path, size: int, huge_pages: bool, direction: str, settings: Settings) -> float:
    engine, block, depth, jobs = settings
    command = (
        *("env", f"GLIBC_TUNABLES=glibc.malloc.hugetlb={int(huge_pages)}"),
        *("fio", "--name=race", "--direct=1", "--group_reporting", "--output-format=json"),
        *(f"--filename={file}", f"--size={size // jobs}", f"--offset_increment={size // jobs}"),
        *(f"--rw={direction}", f"--ioengine={engine}", f"--bs={block}", f"--iodepth={depth}"),
        f"--numjobs={jobs}",
    )
    if jobs == 1 or block.endswith("k"):  # A log would slow small requests by a tenth.
        return float(run_json(*command)["jobs"][0][direction]["bw_bytes"])
    # Jobs with large buffers can start far apart, and fio divides by the time of the longest one.
    with tempfile.TemporaryDirectory() as folder:
        report = run_json(*command, f"--write_lat_log={folder}/race", "--log_unix_epoch=1")
        return float(report["jobs"][0][direction]["io_bytes"]) / logged_seconds(Path(folder))


def tune(rate: Callable[[Settings], float], candidates: Sequence[Settings]) -> Settings:
    """One run can be luck, so the leaders run again."""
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
