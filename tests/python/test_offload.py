import copy

import pytest
import torch
from models import assert_same, make_model, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapline


class CountsInItsGroup(torch.optim.Optimizer):
    def __init__(self, params, looks_at_gradients=False):
        super().__init__(params, {"count": 0, "looks": looks_at_gradients})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            active = [one for one in group["params"] if one.grad is not None]
            group["count"] += sum(one.grad.norm().item() for one in active) if group["looks"] else 1
            for one in active:
                self.state[one]["sum"] = self.state[one].get("sum", 0) + one.grad
                one -= self.state[one]["sum"] / group["count"]


def matrices(model):
    return [pair for pair in model.named_parameters() if pair[1].dim() == 2 and pair[1].numel()]


@pytest.mark.parametrize(
    "kind", [torch.optim.Muon, torch.optim.Adafactor, torch.optim.NAdam, CountsInItsGroup]
)
def test_any_optimizer_gives_the_same_bits_and_the_same_state_dict(kind, tmp_path, device):
    model, reference = make_model(device=device), make_model(device=device)
    plain = kind(matrices(reference))
    train(reference, plain, range(6))

    first = kind(matrices(model))
    train(model, first, [0])
    assert swapline.offload(first, path=tmp_path, memory="8MiB") is first
    calls = []
    first.register_step_pre_hook(lambda *_: calls.append(1))
    train(model, first, [1, 2])
    assert calls == [1, 1]
    held = [value for state in first.state.values() for value in state.values()]
    assert sum(one.nbytes for one in held if isinstance(one, torch.Tensor)) < 20_000

    second = swapline.offload(kind(matrices(model)), path=tmp_path, memory="8MiB")
    second.load_state_dict(first.state_dict())
    train(model, second, [3, 4, 5])
    assert isinstance(second, kind)
    assert_same(model, reference)
    torch.testing.assert_close(
        second.state_dict()["state"],
        plain.state_dict()["state"],
        rtol=0,
        atol=0,
        check_device=False,
    )


def test_a_scheduler_drives_an_offloaded_optimizer(tmp_path):
    model, reference = make_model(), make_model()
    ours = swapline.offload(torch.optim.RMSprop(model.parameters()), tmp_path, "8MiB")
    for one, optimizer in [(model, ours), (reference, torch.optim.RMSprop(reference.parameters()))]:
        train(one, optimizer, range(4), torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert_same(model, reference)


def test_optimizers_that_couple_their_parameters_are_refused(tmp_path):
    model = make_model()
    with pytest.raises(swapline.Error, match="LBFGS"):
        swapline.offload(torch.optim.LBFGS(model.parameters()), tmp_path)
    coupled = swapline.offload(CountsInItsGroup(model.parameters(), True), tmp_path, "8MiB")
    with pytest.raises(swapline.Error, match="over all parameters"):
        train(model, coupled, [0])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.convolution = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.mlp = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 64))

    def forward(self, x):
        x = x + self.attention(x, x, x)[0]
        return x + self.mlp(self.convolution(x.view(2, 4, -1, 64)).reshape(x.shape))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_activations_on_disk_give_the_same_gradients(reentrant, tmp_path, device):
    blocks = nn.ModuleList(Block() for _ in range(12)).to(device)
    inputs = torch.randn(8, 128, 64, device=device, requires_grad=True)

    def forward():
        torch.manual_seed(1)
        x = inputs
        for block in blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return x.square().mean()

    def gradients_of(loss):
        blocks.zero_grad()
        loss.backward()
        return copy.deepcopy([one.grad for one in blocks.parameters()])

    expected = gradients_of(forward())
    offloaded = swapline.offload_activations(tmp_path, memory="4MiB")
    for _ in range(2):
        with offloaded:
            loss = forward()
        exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
        torch.testing.assert_close(gradients_of(loss), expected, **exact)
    stats = offloaded.stats()
    assert stats["bytes_read"] > (100e6 if reentrant is None else 1e6)
    assert stats["disk_in_use"] < 100_000


def test_an_edit_to_a_saved_tensor_is_never_silently_wrong(tmp_path):
    for size in (10, 100_000):
        weight = torch.zeros(size, requires_grad=True)
        with swapline.offload_activations(tmp_path):
            result = weight.exp()
        loss = result.sum()
        result.mul_(2)
        if size == 10:
            with pytest.raises(RuntimeError, match="inplace"):
                loss.backward()
        else:
            loss.backward()
            assert (weight.grad == 1).all()
