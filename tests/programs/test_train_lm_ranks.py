import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")

LAUNCHER = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,tcp"]
LOOPBACK = ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]


@pytest.fixture
def command(train_lm, text, tmp_path):
    def build(ranks, *more):
        model = ("--params", "1000003", "--batch", 64, "--memory", "4MiB", "--json")
        own = train_lm.command("--text", text, "--dir", tmp_path / "store", *model, *more)
        return [*LAUNCHER, *LOOPBACK, "-n", str(ranks), *own] if ranks > 1 else own

    return build


@pytest.fixture
def losses(command):
    def run(*arguments):
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            command(*arguments),
            capture_output=True,
            text=True,
            timeout=120,
            env=environment,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line)["loss"] for line in done.stdout.splitlines()]

    return run


def test_the_number_of_ranks_changes_only_rounding_and_placement_nothing(losses):
    alone = losses(1, "--steps", 12)
    assert losses(3, "--steps", 12) == pytest.approx(alone, abs=5e-3)
    two = losses(2, "--steps", 12)
    assert two == pytest.approx(alone, abs=5e-3)
    assert losses(2, "--steps", 12, "--weights", "nvme", "--optimizer", "host") == two
    assert losses(2, "--steps", 12, "--weights", "nvme", "--no-overlap") == two
    assert losses(2, "--steps", 12, "--optimizer", "host") == two


def test_saved_on_two_ranks_it_continues_on_three_and_on_one(losses):
    expected = losses(2, "--steps", 12)
    seen = [
        loss
        for ranks, last in ((2, 5), (3, 9), (1, 12))
        for loss in losses(ranks, "--steps", last, "--resume")
    ]
    assert seen[:5] == expected[:5]
    assert seen == pytest.approx(expected, abs=5e-3)


def test_killing_one_rank_ends_the_job_and_the_resumed_job_matches(command, losses):
    steps = 80
    expected = losses(2, "--steps", steps)
    chance = random.Random(1)
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    for _ in range(4):
        arguments = command(2, "--steps", steps, "--resume")
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as job:
            first = job.stdout.readline()
            time.sleep(chance.uniform(0, 0.04))
            ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(chance.choice(ranks)), signal.SIGKILL)
            rest, _ = job.communicate(timeout=60)
        assert job.returncode != 0
        for line in map(json.loads, (first + rest).splitlines()):
            assert line["loss"] == expected[line["step"] - 1]
    rest = losses(2, "--steps", steps, "--resume")
    assert 0 < len(rest) < steps
    assert rest == expected[-len(rest) :]


def test_an_error_on_all_ranks_ends_the_job(command):
    done = subprocess.run(
        command(2, "--lr", "nan"), capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode != 0
    assert "lr must be finite" in done.stderr


def test_exported_shards_start_another_job(losses, tmp_path):
    losses(2, "--steps", 3, "--export", tmp_path / "a", "--shard-size", "500KB")
    losses(3, "--steps", 0, "--load", tmp_path / "a", "--export", tmp_path / "b.safetensors")
    shards = sorted((tmp_path / "a").glob("*.safetensors"))
    assert len(shards) > 2
    joined = {name: value for shard in shards for name, value in load_file(shard).items()}
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), joined, rtol=0, atol=0)
    assert losses(1, "--steps", 1, "--load", tmp_path / "a")[0] < losses(1, "--steps", 1)[0] - 0.02


def test_on_cublas_it_follows_the_host(command, losses):
    if not torch.cuda.is_available():
        done = subprocess.run(
            command(1, "--device", "cuda"), capture_output=True, text=True, check=False
        )
        assert (done.returncode, "--device cuda" in done.stderr) == (2, True)
        pytest.skip("there is no CUDA GPU")
    on_gpu = losses(1, "--steps", 12, "--device", "cuda")
    assert on_gpu == pytest.approx(losses(1, "--steps", 12), abs=5e-3)
    assert losses(2, "--steps", 12, "--device", "cuda") == pytest.approx(on_gpu, abs=5e-3)
    for weights in ("device", "nvme"):
        assert losses(1, "--steps", 12, "--device", "cuda", "--weights", weights) == on_gpu
