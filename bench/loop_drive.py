"""Drives made of loop devices. They need root."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def mounted(image: Path) -> Iterator[Path]:
    """Makes a file system in `image`, and yields its root."""
    attach = ["losetup", "--find", "--show", "--direct-io=on", str(image)]
    device = subprocess.check_output(attach, text=True).strip()
    try:
        subprocess.run(["mkfs.ext4", "-q", "-Elazy_itable_init=0", device], check=True)
        with tempfile.TemporaryDirectory(dir=image.parent) as root:
            subprocess.run(["mount", device, root], check=True)
            try:
                yield Path(root)
            finally:
                subprocess.run(["umount", "--lazy", root], check=True)
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


@contextmanager
def loop_drive(parent: Path) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(dir=parent) as image:
        subprocess.run(["fallocate", "--length=4GiB", image.name], check=True)
        with mounted(Path(image.name)) as root:
            yield root


@contextmanager
def distant_drive(parent: Path, program: Path, rate: float, latency: float) -> Iterator[Path]:
    """A drive of 8 GiB in memory, which `program` serves."""
    settings = [f"--size={8 << 30}", f"--rate={rate}", f"--latency={latency}"]
    with (
        tempfile.NamedTemporaryFile(dir=parent) as image,
        subprocess.Popen([program, image.name, *settings], stdout=subprocess.PIPE) as server,
    ):
        if server.stdout is None or not server.stdout.readline():
            raise RuntimeError(f"{program} could not mount its drive")
        try:
            with mounted(Path(image.name)) as root:
                yield root
        finally:
            subprocess.run(["umount", "--lazy", image.name], check=True)
            server.terminate()  # After a failure, open files could keep it alive.
