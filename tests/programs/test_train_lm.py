import collections
import json
import math
import random
import statistics
import subprocess
import time

import pytest


@pytest.fixture
def arguments(text, tmp_path):
    return ("--text", text, "--dir", tmp_path / "store", "--params", "2M", "--memory", "4MiB")


def losses_of(lines):
    return {line["step"]: line["loss"] for line in lines}


def test_it_learns_more_than_byte_frequencies(train_lm, arguments, text, tmp_path):
    counts = collections.Counter(text.read_bytes())
    entropy = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    lines = train_lm.json(*arguments, "--steps", 200)
    assert lines[0]["loss"] == pytest.approx(math.log(256), abs=0.2)
    assert statistics.mean(line["loss"] for line in lines[-20:]) < 0.75 * entropy
    assert lines[-1]["bytes_read"] > 20e6
    assert list((tmp_path / "store").iterdir()) == []


def test_killed_at_any_moment_it_continues_with_the_same_losses(train_lm, arguments):
    steps = 150
    start = time.monotonic()
    expected = losses_of(train_lm.json(*arguments, "--steps", steps))
    step_time = (time.monotonic() - start) / steps

    chance = random.Random(1)
    seen = []
    kills = 0
    while True:
        command = train_lm.command(*arguments, "--steps", steps, "--resume", "--json")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            # Half of the kills land in start-up and resumption, and half in the steps.
            first = process.stdout.readline() if kills % 2 else ""
            time.sleep(chance.uniform(0, 6 * step_time))
            process.kill()
            seen += map(json.loads, (first + process.stdout.read()).splitlines())
        if process.returncode == 0 or (seen and seen[-1]["step"] == steps):
            break
        assert process.returncode == -9
        kills += 1
        assert kills < 2000
    assert kills > 10
    assert all(line["loss"] == expected[line["step"]] for line in seen)
    assert losses_of(seen).keys() == expected.keys()


def test_budget_and_placement_change_no_loss(train_lm, arguments):
    expected = losses_of(train_lm.json(*arguments, "--steps", 9))
    common = (*arguments[:-1], "64MiB", "--resume")
    lines = train_lm.json(*common, "--steps", 4, "--weights", "nvme")
    lines += train_lm.json(*arguments, "--resume", "--steps", 9)
    assert losses_of(lines) == expected
    assert train_lm.json(*common, "--steps", 9) == []


def test_another_model_is_refused_and_the_checkpoint_stays(train_lm, arguments):
    train_lm.run(*arguments, "--steps", 2, "--resume")
    larger = [argument if argument != "2M" else "3M" for argument in arguments]
    error = train_lm.run(*larger, "--steps", 3, "--resume", code=2).stderr
    assert "embedding" in error
    assert "checkpoint has" in error
    assert [line["step"] for line in train_lm.json(*arguments, "--steps", 3, "--resume")] == [3]


@pytest.mark.parametrize(
    ("content", "option", "cause"),
    [
        (b"tiny", (), "has 4 bytes"),
        (b"long enough", ("--memory", "1MiB"), "too small"),
        (b"long enough", ("--memory", "128M"), "not a size"),
        (b"long enough", ("--params", "10"), "--params"),
        (b"long enough", ("--lr", "nan"), "lr must be finite"),
    ],
)
def test_bad_input_names_its_cause(train_lm, tmp_path, content, option, cause):
    (tmp_path / "text").write_bytes(content)
    done = train_lm.run("--text", tmp_path / "text", "--dir", tmp_path, *option, code=2)
    assert cause in done.stderr
