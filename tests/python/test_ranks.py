import subprocess
import sys
from pathlib import Path

import pytest


def launch(environment, ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, Path(__file__).with_name(script), *map(str, arguments)],
        env={**environment, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all cases passed") == ranks


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks(kind, tmp_path, environment, device):
    launch({**environment, "TEST_DEVICE": device}, 2, "ranks_worker.py", kind, tmp_path)
    assert list(tmp_path.rglob("swapline-scratch-*")) == []


def test_a_job_continues_on_another_number_of_ranks(tmp_path, environment):
    on_host = {**environment, "TEST_DEVICE": "cpu"}
    for turn, ranks in enumerate((2, 3, 1)):
        launch(on_host, ranks, "resharding_worker.py", tmp_path, 2 * turn, 2 * turn + 2)
