import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks(kind, tmp_path, environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *loopback, Path(__file__).with_name("ranks_worker.py"), kind, tmp_path],
        env={**environment, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("all cases passed") == 2
    assert list(tmp_path.rglob("swapline-scratch-*")) == []
