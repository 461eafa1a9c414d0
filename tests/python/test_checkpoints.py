import os

import numpy as np
import pytest
import torch
from models import assert_same, make_model, train
from torch.optim import lr_scheduler

import swapline

SCHEDULES = {
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "chained": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10),
}


def open_run(path, seed=0, device="cpu", **options):
    model = make_model(seed, device, torch.bfloat16)
    options = {"path": path, "memory": "4MiB", "resume": True, **options}
    return model, swapline.optim.AdamW(model.named_parameters(), **options)


@pytest.mark.parametrize("habit", ["plain", "extra first", "reload first", "reload later"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_resumed_run_is_the_uninterrupted_one(schedule, habit, tmp_path, device):
    model, optimizer = open_run(tmp_path, device=device)
    assert optimizer.extra is None
    scheduler = schedule(optimizer)
    train(model, optimizer, range(5), scheduler)
    optimizer.checkpoint(extra={"scheduler": scheduler.state_dict()})
    train(model, optimizer, range(5, 8), scheduler)
    optimizer.close()

    resumed, optimizer = open_run(tmp_path, seed=1, device=device)
    early = optimizer.extra if habit == "extra first" else None
    if habit == "reload first":
        optimizer.load_state_dict(optimizer.state_dict())
    scheduler = schedule(optimizer)
    if habit == "reload later":
        optimizer.load_state_dict(optimizer.state_dict())
    scheduler.load_state_dict((early or optimizer.extra)["scheduler"])
    train(resumed, optimizer, range(optimizer.steps_done, 8), scheduler)
    assert_same(resumed, model)


def test_a_changed_argument_wins_over_the_saved_one(tmp_path):
    _, optimizer = open_run(tmp_path, lr=0.1)
    optimizer.param_groups[0].update(lr=0.05, eps=0.5)
    optimizer.checkpoint().wait()
    optimizer.close()
    _, optimizer = open_run(tmp_path, lr=0.2)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["eps"]) == (0.2, 0.5)


def test_named_checkpoints_roll_back(tmp_path):
    model, optimizer = open_run(tmp_path, keep=2)
    optimizer.checkpoint(extra=torch.arange(3), name="start")
    for step in range(4):
        train(model, optimizer, [step])
        optimizer.checkpoint()
    assert [one["step"] for one in optimizer.checkpoints()] == [0, 3, 4]
    optimizer.roll_back("start")
    assert_same(model, make_model(dtype=torch.bfloat16))
    assert (optimizer.steps_done, optimizer.extra.tolist()) == (0, [0, 1, 2])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_extras_that_would_run_code_are_neither_saved_nor_loaded(tmp_path):
    _, optimizer = open_run(tmp_path / "run")
    for extra in (RunsCode(tmp_path / "ran"), np.random.get_state(), lambda: 0):
        with pytest.raises(swapline.InvalidArgumentError, match="extra"):
            optimizer.checkpoint(extra=extra)
    optimizer.checkpoint()
    optimizer.close()

    torch.save(RunsCode(tmp_path / "ran"), tmp_path / "planted")
    with swapline.Store(tmp_path / "run") as store:
        store.commit(extra=(tmp_path / "planted").read_bytes())
    with pytest.raises(swapline.Error, match="would run code"):
        open_run(tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_scratch_is_private_and_a_store_has_one_writer_and_one_layout(tmp_path):
    _, scratch = open_run(tmp_path, resume=False)
    with pytest.raises(swapline.Error, match="scratch"):
        scratch.checkpoint()
    _, optimizer = open_run(tmp_path)
    optimizer.checkpoint()
    with pytest.raises(swapline.Error, match="another writer"):
        open_run(tmp_path)
    optimizer.close()
    with pytest.raises(swapline.Error, match="closed"):
        optimizer.step()
    with pytest.raises(swapline.Error, match=r"frozen.*bf16.*f32") as caught:
        swapline.optim.AdamW(make_model().named_parameters(), path=tmp_path, resume=True)
    assert caught.value.code == "layout_mismatch"
    assert open_run(tmp_path)[1].steps_done == 0


def anonymous_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024


def test_saving_and_loading_a_state_dict_takes_no_memory_of_its_size(tmp_path):
    weight = torch.nn.Parameter(torch.randn(30_000_000).bfloat16())
    weight.grad = weight.detach().clone()
    optimizer = swapline.optim.AdamW([weight], path=tmp_path, memory="16MiB")
    optimizer.step()
    before = anonymous_bytes()
    saved = optimizer.state_dict()
    torch.save(saved, tmp_path / "state.pt")
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt", mmap=True))
    assert anonymous_bytes() - before < 50e6
    assert torch.equal(optimizer.state[weight]["exp_avg"], saved["state"][0]["exp_avg"])
    (tmp_path / "state.pt").unlink()
