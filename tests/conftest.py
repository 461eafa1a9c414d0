import json
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


class Program:
    def __init__(self, name):
        self.path = ROOT / "build/bin" / name

    def command(self, *args):
        return [str(self.path), *map(str, args)]

    def run(self, *args, code=0):
        done = subprocess.run(self.command(*args), capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        return done

    def json(self, *args):
        return [json.loads(line) for line in self.run(*args, "--json").stdout.splitlines()]


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and tests that send it would hang."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def cli():
    return Program("swapline")


@pytest.fixture(scope="session")
def train_lm():
    return Program("train_lm")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "headers.txt"
    path.write_bytes(b"".join(h.read_bytes() for h in sorted(ROOT.glob("include/swapline/*.hpp"))))
    return path
