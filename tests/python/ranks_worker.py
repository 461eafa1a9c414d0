"""Run by test_ranks.py under torchrun, on two gloo ranks, which can share a GPU."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import make_model
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import swapline

RULE = {"lr": 3e-3, "eps": 1e-4}
CLIP = 0.05
DEVICE = os.environ["TEST_DEVICE"]


def wrapped(kind, seed=0):
    model = make_model(seed, DEVICE)
    if kind == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=True)
    model.convolution.to(memory_format=torch.contiguous_format)  # FSDP takes neither of these.
    model.empty.requires_grad_(False)
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for part in (model.wide, model.sometimes, model):
        fully_shard(part, mesh=mesh)
    return model


def open_run(kind, path, seed=0, **options):
    model = wrapped(kind, seed)
    options.update(path=path, memory="4MiB", max_grad_norm=CLIP)
    return model, swapline.optim.AdamW(model.named_parameters(), **RULE, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step, dist.get_rank()).backward()
        optimizer.step()


def whole(weight):
    if not isinstance(weight, DTensor):
        return weight.detach().clone()
    # With gloo, full_tensor() crashes on GPU memory: github.com/pytorch/pytorch/issues/152645
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, weight.to_local().detach().cpu())
    return torch.cat(shards).to(DEVICE)


def weights_of(model):
    return [whole(one) for one in model.parameters()]


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def follows_one_process(kind, path):
    reference = make_model(0, DEVICE)
    plain = torch.optim.AdamW(reference.parameters(), **RULE)
    for step in range(5):
        plain.zero_grad()
        ((reference(step, 0) + reference(step, 1)) / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), CLIP)
        plain.step()

    model, optimizer = open_run(kind, path, resume=True)
    train(model, optimizer, range(5))
    assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=2e-5)

    optimizer.checkpoint().wait()
    count = sum(one.numel() for one in reference.parameters())
    optimizer.checkpoint().wait()
    assert 0.45 < optimizer.stats()["disk_in_use"] / (12 * count) < 0.6
    if kind == "ddp" and dist.get_rank() == 0:
        ours, theirs = optimizer.state_dict()["state"], plain.state_dict()["state"]
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6, check_device=False)
    dist.barrier()


def one_ranks_overflow_stops_all(kind, path):
    model, optimizer = open_run(kind, path)
    train(model, optimizer, [0])
    before = weights_of(model)
    if dist.get_rank() == 1:
        gradient = list(model.parameters())[-3].grad
        (gradient.to_local() if isinstance(gradient, DTensor) else gradient).fill_(float("inf"))
    with pytest.warns(UserWarning, match="not finite"):
        optimizer.step()
    assert_same(weights_of(model), before)


def resumes_from_what_all_ranks_have(kind, path):
    model, optimizer = open_run(kind, path, resume=True)
    for step in range(4):
        train(model, optimizer, [step])
        optimizer.checkpoint(extra=step).wait()
    assert [one["step"] for one in optimizer.checkpoints()] == [3, 4]
    train(model, optimizer, [4, 5])
    expected = weights_of(model)
    optimizer.close()

    if dist.get_rank() == 1:  # As if it had been stopped while saving.
        max((path / "rank-1").glob("checkpoint-*")).unlink()
    model, optimizer = open_run(kind, path, seed=1, resume=True)
    assert (optimizer.steps_done, optimizer.extra) == (3, 2)
    assert [one["step"] for one in optimizer.checkpoints()] == [3]
    train(model, optimizer, [3, 4, 5])
    assert_same(weights_of(model), expected)
    optimizer.close()

    if dist.get_rank() == 1:
        shutil.rmtree(path / "rank-1")
    for _ in range(2):
        with pytest.raises(swapline.Error, match="rank 1 is missing"):
            open_run(kind, path, resume=True)
    with pytest.raises(swapline.Error, match="rank 1 is missing"):
        open_run(kind, path, resume=True, process_group=False)


def goes_back_together_or_not_at_all(kind, path):
    model, optimizer = open_run(kind, path, resume=True)
    saved = {}
    for step, name in enumerate(("first", "second", "third")):
        train(model, optimizer, [step])
        optimizer.checkpoint(name=name).wait()
        saved[name] = weights_of(model)
    optimizer.delete_checkpoint("third")
    optimizer.roll_back("second")
    assert_same(weights_of(model), saved["second"])

    if dist.get_rank() == 1:
        os.truncate(path / "rank-1" / "swapline.data", 4096)
    for give_up_second in (
        lambda: optimizer.roll_back("first"),
        lambda: optimizer.delete_checkpoint("second"),
    ):
        with pytest.raises(swapline.Error, match=r"rank-1.*truncated"):
            give_up_second()
    assert [one["name"] for one in optimizer.checkpoints()[-2:]] == ["first", "second"]
    assert_same(weights_of(model), saved["second"])


def distributed_checkpoint_resumes(kind, path):
    model, optimizer = open_run(kind, path)
    train(model, optimizer, range(3))
    dcp.save(
        dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path / "dcp"
    )
    train(model, optimizer, [3, 4])

    resumed, fresh = open_run(kind, path, seed=1)
    saved = dict(zip("mo", get_state_dict(resumed, fresh), strict=True))
    dcp.load(saved, checkpoint_id=path / "dcp")
    set_state_dict(resumed, fresh, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    train(resumed, fresh, [3, 4])
    assert_same(weights_of(resumed), weights_of(model))


def models_that_are_not_replicas_are_not_mixed(_, path):
    model = make_model(0, DEVICE)
    optimizer = swapline.optim.AdamW(model.parameters(), path=path)
    with pytest.raises(swapline.Error, match="process_group=False"):
        train(model, optimizer, [0])
    alone = swapline.optim.AdamW(model.parameters(), path=path, process_group=False)
    train(model, alone, range(1 + dist.get_rank()))
    assert alone.steps_done == 1 + dist.get_rank()


def rank_zero_saves_after_the_others_have_ended(kind, path):
    model, optimizer = open_run(kind, path)
    train(model, optimizer, [1])
    if kind == "ddp" and dist.get_rank() == 0:
        time.sleep(1)
        assert optimizer.state_dict()["state"][9]["exp_avg_sq"].any()


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    dist.init_process_group("gloo")
    for case in (
        follows_one_process,
        one_ranks_overflow_stops_all,
        resumes_from_what_all_ranks_have,
        goes_back_together_or_not_at_all,
        distributed_checkpoint_resumes,
        models_that_are_not_replicas_are_not_mixed,
    ):
        case(sys.argv[1], Path(sys.argv[2]) / case.__name__)
        dist.barrier()
    rank_zero_saves_after_the_others_have_ended(sys.argv[1], Path(sys.argv[2]))
    left_open = open_run(sys.argv[1], Path(sys.argv[2]))
    print("all cases passed")
    dist.destroy_process_group()
