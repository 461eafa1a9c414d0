import copy
import gc
import io
import weakref

import pytest
import torch
from models import assert_same, make_model, train
from torch import nn

import swapline


def open_run(path, overlap, device="cpu", dtype=torch.bfloat16, seed=0, in_backward=False, **more):
    model = make_model(seed, device, dtype)
    optimizer = swapline.optim.AdamW(
        model.named_parameters(), lr=3e-3, path=path, memory="4MiB", **more
    )
    if overlap:
        optimizer.overlap(model, in_backward=in_backward)
    return model, optimizer


@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_bits_are_those_of_a_run_without_overlap(tmp_path, device, state, in_backward):
    options = {"state": state, "max_grad_norm": None if in_backward else 0.05}
    runs = [
        open_run(tmp_path, on, device, in_backward=in_backward, **options) for on in (False, True)
    ]
    for model, optimizer in runs:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in range(7):
            with optimizer.accumulating():
                model(step + 50).backward()
            model(step).backward()
            optimizer.step()
            scheduler.step()
            (optimizer if step % 2 else model).zero_grad(set_to_none=step % 3 == 0)
    model, optimizer = runs[1]
    assert optimizer.stats()["overlapped"] >= 7
    assert type(model.wide[0].weight) is not nn.Parameter, "zero_grad must not wait"
    assert_same(model, runs[0][0])
    ours, theirs = (run[1].state_dict()["state"] for run in runs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Late(nn.Module):
    """Its update takes long, and the end of `weight` comes last."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(3_000_000))
        self.weight = nn.Parameter(torch.zeros(1000, 1000))

    def forward(self):
        return self.weight.min()


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(_, weight):
        return weight.clone()


def stepped(model, path, **options):
    optimizer = swapline.optim.SGD(
        model.parameters(), lr=1, momentum=0.5, path=path, memory="4MiB", **options
    )
    optimizer.overlap(model)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, -1)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model(),
        lambda model: model.eval()(),
        lambda model: model.weight * 1,
        lambda model: model.weight.data,
        lambda model: model.weight.T,
        lambda model: model.weight[-1],
        lambda model: torch.cat(tensors=[model.weight]),
        lambda model: torch.from_numpy(model.weight.numpy(force=True)),
        lambda model: torch.from_numpy(model.weight.detach().cpu().numpy()),
        lambda model: torch.empty(1000, 1000).copy_(model.weight),
        lambda model: model.state_dict()["weight"],
        lambda model: saved_and_loaded(model.state_dict())["weight"],
        lambda model: saved_and_loaded(model).weight,
        lambda model: copy.deepcopy(model).weight,
        lambda model: copy.deepcopy(model)(),
        lambda model: model.double().weight,
        lambda model: Custom.apply(model.weight),
        lambda model: -model.weight.grad,
        lambda model: torch.compile(model, backend="eager")(),
        lambda model: torch.compile(lambda: model.weight * 1, backend="eager")(),
    ],
)
def test_every_way_to_a_weight_waits(tmp_path, read, device):
    model = Late().to(device)
    with stepped(model, tmp_path) as optimizer:
        assert optimizer.stats()["overlapped"] == 2
        seen = read(model)
        assert type(seen) in (torch.Tensor, nn.Parameter)
        assert seen.flatten()[-1] == 1
        assert (seen == 1).all()


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_call_that_cannot_wait_raises(tmp_path):
    model = Late()
    with stepped(model, tmp_path) as optimizer:
        with pytest.raises(RuntimeError, match=r"optimizer\.wait"):
            torch.tensor(model.weight)
        optimizer.wait()
        assert (torch.tensor(model.weight) == 1).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.weight.grad.zero_(),
        lambda model: model.weight.grad.data.zero_(),
        lambda model: model.weight.grad.mul_(0),
        lambda model: torch._foreach_zero_([model.weight.grad]),
        lambda model: model.zero_grad(set_to_none=False),
    ],
)
def test_gradients_zeroed_in_place_spoil_no_update(tmp_path, change, device):
    model = Late().to(device)
    with stepped(model, tmp_path):
        change(model)
        assert (model.weight == 1).all()
        assert not model.weight.grad.any()


def test_weights_written_during_the_update_win(tmp_path, device):
    model = Late().to(device)
    with stepped(model, tmp_path) as optimizer:
        model.load_state_dict(Late().state_dict())
        optimizer.wait()
        assert not model.weight.any()


def test_memory_that_has_an_alias_is_not_left_to_the_background(tmp_path):
    model = Late()
    alias = model.weight.detach().numpy()
    with stepped(model, tmp_path) as optimizer:
        assert alias[-1, -1] == 1
        assert optimizer.stats()["overlapped"] == 1


def test_compiled_modules_see_whole_weights(tmp_path):
    in_place = Late()
    in_place.compile(backend="eager")
    for compiled in (in_place, torch.compile(Late(), backend="eager")):
        model = nn.Sequential(compiled)
        with stepped(model, tmp_path):
            assert model[0]() == 1


def test_a_checkpoint_behind_the_update_resumes_to_the_same_bits(tmp_path, device):
    model, optimizer = open_run(tmp_path, True, device, resume=True)
    for step in range(4):
        train(model, optimizer, [step])
        optimizer.checkpoint()
    train(model, optimizer, [4, 5])
    optimizer.close()
    resumed, optimizer = open_run(tmp_path, True, device, seed=1, resume=True)
    train(resumed, optimizer, [4, 5, 6])
    optimizer.roll_back(optimizer.checkpoints()[-1]["number"])
    train(resumed, optimizer, [4, 5])
    assert_same(resumed, model)


def test_dropping_the_optimizer_gives_the_model_back(tmp_path, device):
    model = Late().to(device)
    optimizer = weakref.ref(stepped(model, tmp_path))
    gc.collect()
    assert optimizer() is None
    assert type(model.weight) is nn.Parameter
    assert (model.weight == 1).all()
    assert not model._forward_pre_hooks
    assert list(tmp_path.iterdir()) == []


def test_in_backward_refuses_what_would_be_silently_wrong(tmp_path):
    with pytest.raises(swapline.Error, match="cannot clip"):
        open_run(tmp_path, True, in_backward=True, max_grad_norm=1)
    model, optimizer = open_run(tmp_path, True, in_backward=True)
    model(0).backward()
    with pytest.raises(swapline.Error, match="clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(swapline.Error, match="accumulating"):
        model(1)
    optimizer.param_groups[0]["lr"] = 1
    with pytest.raises(swapline.Error, match="before the backward pass"):
        optimizer.step()
    with pytest.raises(swapline.Error, match="closed"):
        optimizer.step()
    optimizer.close()
    assert model(1).isfinite()


def test_compact_state_converts_through_a_state_dict_and_a_checkpoint(tmp_path):
    model, exact = open_run(tmp_path / "exact", False, resume=True)
    train(model, exact, range(3))
    exact.checkpoint().wait()
    expected = exact.state_dict()
    _, loaded = open_run(tmp_path, False, state="compact")
    loaded.load_state_dict(expected)
    exact.close()
    _, resumed = open_run(tmp_path / "exact", False, state="compact", resume=True)
    for compact in (loaded, resumed):
        for key, state in compact.state_dict()["state"].items():
            for field in ("exp_avg", "exp_avg_sq"):
                wanted = expected["state"][key][field]
                assert (state[field] - wanted).norm() <= 0.1 * wanted.norm()
    with pytest.raises(swapline.Error, match="'exact' or 'compact'"):
        open_run(tmp_path, False, state="small")
