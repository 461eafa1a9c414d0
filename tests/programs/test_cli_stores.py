import collections
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import pytest

np = pytest.importorskip("numpy")
swapline = pytest.importorskip("swapline")

ODD_ID = 'a "\x1b[31m\n名前 [0]'


@pytest.fixture
def store(tmp_path):
    """Checkpoint 1 is named "2" and 2 is named "new"; only the second has a NaN."""
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    with swapline.Store(tmp_path / "store") as opened:
        opened.put("grid", values).wait()
        opened.put(ODD_ID, np.array([2**63 - 1, -5])).wait()
        opened.commit(name="2")
        values[1, 2] = np.nan
        opened.put("grid", values).wait()
        opened.commit(name="new")
    return tmp_path / "store"


def result(cli, *arguments, code=0):
    return json.loads(cli.run(*arguments, "--json", code=code).stdout)


def on_terminal(command, **environment):
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    subprocess.run(command, stdout=terminal, stderr=terminal, env=environment, check=False)
    shown = os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    return shown


def peak_resident_bytes(command):
    """Through a small process, since a child's peak starts at its parent's size."""
    script = (
        "import os, sys; child = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
        "_, status, usage = os.wait4(child, 0); print(usage.ru_maxrss); sys.exit(status > 0)"
    )
    output = subprocess.check_output([sys.executable, "-S", "-c", script, *command])
    return int(output.split()[-1]) << 10


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "export", "checkpoints"])
def test_each_command_has_an_example_and_refuses_what_is_no_store(cli, tmp_path, command):
    assert f"Example: swapline {command}" in cli.run(command, "--help").stdout
    second = [tmp_path / "out"] if command in ("diff", "export") else []
    for path in (tmp_path, tmp_path / "absent"):
        assert "no Swapline store" in cli.run(command, path, *second, code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_inspect_gives_statistics_a_histogram_and_chosen_values(cli, store):
    shown = result(cli, "inspect", store, "grid", "--bins", 2, "--at", "5:7,-1")
    (values,) = shown["statistics"]
    assert (values["min"], values["max"], values["nans"], values["zeros"]) == (0, 11, 1, 1)
    assert (values["mean"], values["histogram"]) == (60 / 11, [6, 5])
    assert [(one["coordinates"], one["fields"]["values"]) for one in shown["values"]] == [
        ([1, 1], 5),
        ([1, 2], "nan"),
        ([2, 3], 11),
    ]
    assert result(cli, "inspect", store, ODD_ID)["values"][0]["fields"]["values"] == 2**63 - 1
    assert "####" in cli.run("inspect", store, "grid").stdout
    for position, cause in [("12", "12 elements"), ("-13", "12 elements"), ("1e3", "not an index")]:
        assert cause in cli.run("inspect", store, "grid", f"--at={position}", code=2).stderr


def test_filters_and_the_finder(cli, store):
    def ids(*filters):
        return [one["id"] for one in result(cli, "inspect", store, *filters)["ids"]]

    assert ids() == [ODD_ID, "grid"]
    assert ids("--filter", "[0]") == [ODD_ID]
    assert ids("--filter", "g*d") == ["grid"]
    assert ids("--filter", "absent") == []
    (found,) = result(cli, "inspect", store, "--non-finite", code=1)["statistics"]
    assert (found["id"], found["first_non_finite"]) == ("grid", 6)
    assert (
        "All values are finite"
        in cli.run("inspect", store, "--non-finite", "--checkpoint", 1).stdout
    )
    assert "filter" in cli.run("inspect", store, "--non-finite", "--filter", "x", code=2).stderr
    assert "\x1b" not in cli.run("inspect", store, "--statistics").stdout


def test_deepspeed_files_have_the_types_of_their_folders(cli, tmp_path):
    files = {
        "optimizer/rank0/7.tensor.swp": np.array([1, np.inf, 3], np.float32),
        "optimizer/rank0/7_gradient_0_2.tensor.swp": np.array([1, 2, np.nan], np.float32),
        "float16params/rank0/0_param.tensor.swp": np.array([0.5, -2], np.float16),
        "bfloat16params/rank0/0_param.tensor.swp": np.array([0x3F80, 0x4040], np.uint16),
    }
    for name, values in files.items():
        path = tmp_path / "zero_stage_3" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        values.tofile(path)
    shown = result(cli, "inspect", tmp_path, "--statistics")["statistics"]
    assert [(one["min"], one["max"]) for one in shown] == [(1, 3), (-2, 0.5), (1, 3), (1, 2)]
    (found,) = result(cli, "inspect", tmp_path, "--non-finite", code=1)["statistics"]
    assert found["id"] == "zero_stage_3/optimizer/rank0/7.tensor.swp"
    (alone,) = result(cli, "inspect", tmp_path / found["id"], "--raw-dtype", "bf16")["ids"]
    assert (alone["id"], alone["shape"]) == ("7.tensor.swp", [6])


def test_a_checkpoint_is_never_guessed(cli, store):
    assert "name:2 or number:2" in cli.run("checkpoints", store, "--roll-back", 2, code=2).stderr
    assert "several" in cli.run("checkpoints", store, "--delete", "step:0", code=2).stderr
    assert "no checkpoint named" in cli.run("checkpoints", store, "--delete", "x", code=2).stderr
    (difference,) = result(cli, "diff", store, "--from", "name:2", code=1)["differences"]
    assert (difference["id"], difference["first"], difference["largest"]) == ("grid", 6, "inf")
    assert "0 differences" in cli.run("diff", store, "--from", "number:2", "--to", "new").stdout
    assert "second store" in cli.run("diff", store, code=2).stderr


def test_a_damaged_store_is_named_saved_and_rolled_back(cli, store, tmp_path):
    data = bytearray((store / "swapline.data").read_bytes())
    data[data.index(np.float32([5, np.nan]).tobytes())] ^= 1
    (store / "swapline.data").write_bytes(data)
    before = snapshot(store)
    report = result(cli, "verify", store, code=1)
    assert [(one["id"], one["checkpoints"]) for one in report["damage"]] == [("grid", [2])]
    assert report["newest_whole"]["number"] == 1
    assert "--roll-back number:1" in cli.run("verify", store, code=1).stdout
    assert "grid" in cli.run("inspect", store, "--non-finite", code=1).stderr
    assert "grid" in cli.run("export", store, tmp_path / "out", code=1).stderr
    assert "grid" in cli.run("checkpoints", store, "--copy-to", tmp_path / "out", code=1).stderr
    cli.run("checkpoints", store, "--copy-to", tmp_path / "out", "--checkpoint", 1)
    assert snapshot(store) == before

    assert "Deleted checkpoint 2 (new)" in cli.run("checkpoints", store, "--roll-back", 1).stdout
    assert "no damage" in cli.run("verify", store).stdout
    cli.run("diff", store, tmp_path / "out")


def test_colour_and_progress_need_a_terminal(cli, store):
    assert b"\x1b[32m" in on_terminal(cli.command("verify", store))
    plain = on_terminal(cli.command("verify", store), NO_COLOR="1")
    assert b"verifying" in plain
    assert b"\x1b[32m" not in plain
    done = cli.run("verify", store)
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["v1/adamw", "v1/two-ranks", "v2/two-ranks", "v2/compact"])
def test_copies_of_golden_stores_have_their_values(cli, root, tmp_path, name):
    shutil.copytree(root / "tests/golden" / name, tmp_path / "golden")
    cli.run("checkpoints", tmp_path / "golden", "--copy-to", tmp_path / "copy")
    cli.run("verify", tmp_path / "copy")
    assert result(cli, "diff", tmp_path / "golden", tmp_path / "copy")["fields_compared"] > 0


def test_every_command_works_beside_a_writer_and_the_copy_resumes(cli, train_lm, text, tmp_path):
    run = tmp_path / "run"
    options = ("--text", text, "--params", "1M", "--memory", "4MiB", "--resume")
    command = train_lm.command(*options, "--dir", run, "--steps", "1M", "--json")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            losses = [json.loads(writer.stdout.readline())["loss"] for _ in range(3)]
            for turn in range(3):
                cli.run("verify", run)
                cli.run("inspect", run, "--non-finite")
                cli.run("export", run, tmp_path / "weights", "--state")
                copy = tmp_path / f"copy-{turn}"
                step = result(cli, "checkpoints", run, "--copy-to", copy)["copied"]["step"]
            assert "in use" in cli.run("checkpoints", run, "--roll-back", 1, code=2).stderr
            while len(losses) < step + 2:
                losses.append(json.loads(writer.stdout.readline())["loss"])
        finally:
            writer.kill()
    resumed = train_lm.json(*options, "--dir", copy, "--steps", step + 2)
    assert [line["loss"] for line in resumed] == losses[step : step + 2]


def test_large_work_keeps_to_its_budget_and_an_interrupt_leaves_nothing(cli, tmp_path):
    store = tmp_path / "store"
    with swapline.Store(store) as opened:
        opened.put("large", np.ones(48 << 20, np.float32)).wait()
    for arguments in [
        ("inspect", store, "large"),
        ("verify", store),
        ("diff", store, store),
        ("export", store, tmp_path / "weights"),
        ("checkpoints", store, "--copy-to", tmp_path / "copy"),
    ]:
        assert peak_resident_bytes(cli.command(*arguments, "--memory", "16MiB")) < 40 << 20
    shutil.rmtree(tmp_path / "copy")
    shutil.rmtree(tmp_path / "weights")

    with subprocess.Popen(cli.command("checkpoints", store, "--copy-to", tmp_path / "c")) as copier:
        while len(os.listdir(tmp_path)) == 1 and copier.poll() is None:
            time.sleep(0.001)
        copier.send_signal(signal.SIGINT)
    finished = copier.returncode == 0
    assert sorted(os.listdir(tmp_path)) == (["c", "store"] if finished else ["store"])
    assert finished or copier.returncode == -signal.SIGINT


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_transformers_loads_the_exported_weights(cli, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=99, n_positions=16)
    model = transformers.GPT2LMHeadModel(config).to(getattr(torch, dtype))
    model.transformer.wpe.weight.requires_grad = False
    tokens = torch.arange(16).view(1, 16)
    with swapline.optim.AdamW(model.named_parameters(), path=tmp_path / "run", resume=True) as opt:
        for _ in range(4):
            opt.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            opt.step()
            opt.checkpoint().wait()
    config.save_pretrained(tmp_path / "model")
    cli.run("export", tmp_path / "run", tmp_path / "model", "--shard-size", "20kB")
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "model", dtype=model.dtype, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def events_in(path):
    """As Perfetto does, it passes over a last event that a kill has torn."""
    lines = path.read_text().removeprefix("[").splitlines()
    return [json.loads(line.rstrip(",")) for line in lines[:-1]]


def test_each_process_leaves_a_trace_even_if_it_is_killed(train_lm, text, tmp_path):
    options = ("--text", text, "--params", "2M", "--memory", "4MiB", "--resume", "--json")
    environment = {**os.environ, "SWAPLINE_TRACE": str(tmp_path / "traces/run.json")}
    command = train_lm.command(*options, "--dir", tmp_path / ODD_ID, "--steps")
    subprocess.run([*command, "3"], env=environment, check=True)
    with subprocess.Popen([*command, "1M"], env=environment, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        while (tmp_path / "traces/run.1.json").stat().st_size < 100_000:
            writer.stdout.readline()
        writer.kill()
    assert "read" in {event["name"] for event in events_in(tmp_path / "traces/run.1.json")}

    open_spans = collections.defaultdict(list)
    names = collections.Counter()
    for event in json.loads((tmp_path / "traces/run.json").read_text()):
        track = open_spans[event.get("id2", {}).get("local", event.get("tid"))]
        if event["ph"] in "Bb":
            track.append(event)
        elif event["ph"] in "Ee":
            begin = track.pop()
            assert begin["name"] == event["name"]
            assert begin["ts"] <= event["ts"]
            names[event["name"]] += 1
    assert not any(open_spans.values())
    assert names["step"] == names["checkpoint"] == 3
    assert {"read", "write", "sync", "compute", "stall"} <= names.keys()


def test_the_trace_is_an_option_too(cli, tmp_path):
    with swapline.Store(tmp_path / "store", trace=tmp_path / "store.json"):
        pass
    bench = ("bench", "step", "--dir", tmp_path, "--params", "1M", "--steps", 1)
    cli.run(*bench, "--trace", tmp_path / "bench.json")
    assert "sync" in {event["name"] for event in events_in(tmp_path / "store.json")}
    assert "compute" in {event["name"] for event in events_in(tmp_path / "bench.json")}


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_drive_can_be_unmounted_as_soon_as_a_command_has_exited(cli, store, tmp_path, command):
    drive = tmp_path / "drive"
    drive.mkdir()
    mount = 'mount -t tmpfs tmpfs "$0" && "$@" && umount "$0"'
    on_own_drive = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, drive]
    if not shutil.which("unshare") or subprocess.call([*on_own_drive, "true"]) != 0:
        pytest.skip("a private tmpfs cannot be mounted")
    script = 'cp -r "$1" "$2/store" && "$3" "$4" "$2/store"'
    look = ["sh", "-c", script, "sh", store, drive, cli.path, command]
    assert subprocess.call([*on_own_drive, *look], stdout=subprocess.DEVNULL) == 0
