import csv
import os
import pty
import subprocess

import pytest

MIB = 1 << 20


@pytest.fixture
def store(train_lm, text, tmp_path):
    path = tmp_path / 'a \x1b[31m"store'
    train_lm.run("--text", text, "--dir", path, "--params", "1M", "--steps", 3, "--resume")
    return path


@pytest.mark.parametrize("durable", [(), ("--durable",)])
def test_bench_step_keeps_to_its_bytes_and_its_memory(cli, tmp_path, durable):
    (tmp_path / "swapline.data").write_text("somebody else's")
    options = ("--dir", tmp_path, "--params", "30M", "--memory", "32MiB", "--steps", 3)
    (result,) = cli.json("bench", "step", *options, *durable)
    assert result["step_seconds"] > 0
    assert 0 < result["peak_resident_bytes"] - result["caller_bytes"] <= (32 + 64) * MIB
    assert [path.name for path in tmp_path.iterdir()] == ["swapline.data"]
    if result["read_bytes_per_param"] == 0:
        pytest.skip("the kernel counts no traffic for this file system")
    assert 12 < result["read_bytes_per_param"] <= 14
    assert 4.5 < result["written_bytes_per_param"] <= 5.5


def test_bench_io_sweeps_and_touches_only_its_own_files(cli, tmp_path):
    (tmp_path / "swapline.data").write_text("somebody else's")
    command = ("bench", "io", "--dir", tmp_path, "--size", "8MiB", "--memory", "16 MiB")
    sweep = ("--tensor-size", "4097,1MiB", "--depth", "1,8", "--backend", "auto,threads")
    rows = cli.json(*command, *sweep, "--unaligned", "--mode", "write,mixed")
    assert len({(row["tensor_bytes"], row["queue_depth"]) for row in rows}) == 4
    assert len(rows) == 8
    for row in rows:
        assert row["mixed_bytes_per_second"] > 0
        assert row["read_bytes_per_second"] is None
        assert 0 < row["write_latency_p50_seconds"] <= row["write_latency_p99_seconds"]

    (row,) = csv.DictReader(cli.run(*command, "--csv").stdout.splitlines())
    assert float(row["read_bytes_per_second"]) > 0
    assert "verified" in cli.run(*command).stdout
    assert (tmp_path / "swapline.data").read_text() == "somebody else's"
    assert len(list(tmp_path.iterdir())) == 1


def test_progress_shows_only_on_a_terminal(cli, tmp_path):
    command = ("bench", "io", "--dir", tmp_path, "--size", "1MiB", "--mode", "read")
    assert cli.run(*command).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run(cli.command(*command), stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"50%  reading" in os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("step", "--params", "0"), "at least 1"),
        (("step", "--params", "1,000"), "not a count"),
        (("step", "--params", "900T"), "do not fit"),
        (("step", "--params", "1M", "--memory", "100KiB"), "too small"),
        (("io", "--size", "1G"), "GiB"),
        (("io", "--size", "1TiB", "--tensor-size", "1"), "limit"),
        (("io", "--device", "cuda:x"), "not a device"),
        (("io", "--backend", "spdk"), "io_uring"),
    ],
)
def test_bad_benchmark_options_name_their_cause(cli, tmp_path, arguments, cause):
    assert cause in cli.run("bench", *arguments, "--dir", tmp_path, code=2).stderr


def test_inspect_lists_partitions_and_members(cli, store):
    (summary,) = cli.json("inspect", store)
    assert (summary["step"], summary["rules"], summary["is_checkpoint"]) == (3, ["adamw"], True)
    assert summary["drives"][0]["directory"] == str(store)
    up, down = summary["ids"][1]["members"]
    assert (up["id"], up["offset"], down["offset"]) == ("blocks.0.up", 0, up["count"])
    (alone,) = cli.json("inspect", store, "blocks.0.up")
    assert {key: alone[key] for key in up} == up

    shown = cli.run("inspect", store).stdout
    assert "group0/flat1/rank0" in shown
    assert "\x1b" not in shown
    assert "exp_avg_sq" in cli.run("inspect", store, "head").stdout


def test_inspect_tells_damage_from_misuse(cli, store, tmp_path):
    assert "nothing with this ID" in cli.run("inspect", store, "absent", code=2).stderr
    assert "no Swapline store" in cli.run("inspect", tmp_path / "absent", code=2).stderr
    assert not (tmp_path / "absent").exists()
    os.truncate(store / "swapline.data", MIB)
    assert "truncated" in cli.run("inspect", store, code=1).stderr


def test_inspect_works_beside_a_running_writer(cli, train_lm, text, tmp_path):
    options = ("--text", text, "--dir", tmp_path, "--params", "1M", "--memory", "4MiB")
    command = train_lm.command(*options, "--steps", "1M", "--resume", "--json")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            summaries = [cli.json("inspect", tmp_path)[0] for _ in range(30)]
            assert writer.poll() is None
            assert "another writer" in train_lm.run(*options, "--resume", code=2).stderr
        finally:
            writer.kill()
    steps = [summary["step"] for summary in summaries]
    assert steps == sorted(steps)
    assert all(summary["has_writer"] for summary in summaries)


def test_doctor_explains_everything_that_is_not_in_use(cli, tmp_path):
    (report,) = cli.json("doctor", tmp_path)
    checks = {check["name"]: check for check in report["checks"]}
    assert {report["backend"], "direct I/O", "GPU", "round trip"} <= checks.keys()
    assert all(
        check["in_use"] or (check["detail"] and check["remedy"]) for check in checks.values()
    )
    assert list(tmp_path.iterdir()) == []
    assert "saves no memory" in cli.run("doctor", "/dev/shm").stdout
