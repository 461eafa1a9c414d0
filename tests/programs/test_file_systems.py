"""File systems that behave unlike a plain ext4."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest


def run_or_skip(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"there is no {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        pytest.skip(f"this drive cannot be made here: {done.stderr}")
    return done.stdout.strip()


@pytest.fixture
def mount(tmp_path):
    with ExitStack() as undo:

        def make(sector, options):
            image, drive = tmp_path / "image", tmp_path / "drive"
            drive.mkdir()
            with image.open("wb") as file:
                file.truncate(256 << 20)
            device = run_or_skip("losetup", "--find", "--show", f"--sector-size={sector}", image)
            undo.callback(subprocess.check_call, ["losetup", "--detach", device])
            run_or_skip("mkfs.ext4", "-qF", f"-b{max(sector, 4096)}", device)
            run_or_skip("mount", "-o", options, device, drive)
            undo.callback(subprocess.check_call, ["umount", drive])
            return drive

        yield make


@pytest.mark.parametrize(
    ("sector", "options", "is_direct"),
    [(4096, "defaults", True), (512, "data=journal", False), (16384, "defaults", False)],
)
def test_data_makes_the_round_trip_and_doctor_says_how(cli, mount, sector, options, is_direct):
    drive = mount(sector, options)
    (report,) = cli.json("doctor", drive)
    in_use = {check["name"]: check["in_use"] for check in report["checks"]}
    assert in_use["round trip"]
    assert in_use["direct I/O"] == is_direct


def test_fuse_is_served_by_threads_and_is_left_empty(cli, tmp_path):
    behind, front = tmp_path / "behind", tmp_path / "front"
    behind.mkdir()
    front.mkdir()
    run_or_skip("bindfs", behind, front)
    try:
        (report,) = cli.json("doctor", front)
    finally:
        subprocess.check_call(["umount", "--lazy", front])
    (direct,) = (check for check in report["checks"] if check["name"] == "direct I/O")
    assert "threads serve" in direct["detail"]
    assert list(behind.iterdir()) == []
