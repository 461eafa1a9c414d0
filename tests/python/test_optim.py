import copy
import inspect
import os
import signal
import threading

import pytest
import torch
from models import assert_close, assert_same, make_model, train
from torch import nn

import swapline

# A large eps keeps rounding from deciding the direction of a step where the gradient is near zero.
RULES = [
    ("AdamW", {"eps": 1e-4}),
    ("AdamW", {"eps": 1e-4, "amsgrad": True, "maximize": True, "betas": (0.4, 0.5)}),
    ("Adam", {"eps": 1e-4, "weight_decay": 0.1}),
    ("Adam", {"eps": 1e-4, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
]


@pytest.fixture
def swap(tmp_path):
    return {"path": tmp_path, "memory": "4MiB"}


def groups_of(model):
    named = list(model.named_parameters())
    return [
        {"params": [pair for pair in named if pair[1].dim() > 1]},
        {"params": [pair for pair in named if pair[1].dim() <= 1], "lr": 3e-3, "weight_decay": 0},
    ]


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Adagrad"])
def test_arguments_and_defaults_are_torchs(name, swap):
    ours, theirs = getattr(swapline.optim, name), getattr(torch.optim, name)
    described = [
        [(one.name, one.default, one.kind) for one in inspect.signature(kind).parameters.values()]
        for kind in (ours, theirs)
    ]
    assert described[0][:-1] == described[1]
    parameters = [nn.Parameter(torch.ones(1))]
    assert isinstance(ours(parameters, **swap), torch.optim.Optimizer)
    assert ours(parameters, **swap).defaults == theirs(parameters).defaults


@pytest.mark.parametrize(("name", "options"), RULES)
def test_it_follows_torch_with_groups_a_scheduler_and_clipping(name, options, swap, device):
    model, reference = make_model(device=device), make_model(device=device)
    ours = getattr(swapline.optim, name)(groups_of(model), **options, **swap, max_grad_norm=0.05)
    theirs = getattr(torch.optim, name)(groups_of(reference), **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR
    train(model, ours, range(8), schedule(ours, 10))
    train(reference, theirs, range(8), schedule(theirs, 10), clip=0.05)
    assert_close(model, reference)
    assert not torch.equal(model.convolution.weight, make_model(device=device).convolution.weight)
    assert model.convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert ours.steps_done == 8
    assert ours.grad_norm > 0.05


@pytest.mark.parametrize(("name", "options"), RULES)
def test_state_dicts_go_to_torch_and_come_back(name, options, swap, tmp_path, device):
    model, reference = make_model(device=device), make_model(device=device)
    train(reference, getattr(torch.optim, name)(reference.parameters(), **options), range(7))
    saved = None
    for package, steps in [(swapline, [0]), (torch, [1, 2]), (swapline, [3, 4]), (torch, [5, 6])]:
        extra = swap if package is swapline else {}
        optimizer = getattr(package.optim, name)(model.parameters(), **options, **extra)
        if saved:
            optimizer.load_state_dict(torch.load(saved, mmap=True))
        train(model, optimizer, steps)
        torch.save(optimizer.state_dict(), saved := tmp_path / f"{steps[0]}.pt")
    assert_close(model, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_follows_an_fp32_master_and_its_state_dict_is_exact(dtype, swap, device):
    model = make_model(device=device, dtype=dtype)
    masters = [nn.Parameter(one.detach().float()) for one in model.parameters()]
    ours, theirs = swapline.optim.AdamW(model.parameters(), **swap), torch.optim.AdamW(masters)
    for step in range(5):
        train(model, ours, [step])
        for master, one in zip(masters, model.parameters(), strict=True):
            master.grad = None if one.grad is None else one.grad.float()
        theirs.step()
    for master, one in zip(masters, model.parameters(), strict=True):
        if one in ours.state and one.numel():
            torch.testing.assert_close(
                ours.state[one]["master"], master.cpu(), rtol=1e-5, atol=1e-6
            )
            assert torch.equal(ours.state[one]["master"].to(dtype), one.cpu())

    twin = make_model(1, device, dtype)
    resumed = swapline.optim.AdamW(twin.parameters(), lr=5, **swap)
    train(twin, resumed, [1])
    resumed.load_state_dict(ours.state_dict())
    twin.load_state_dict(model.state_dict())
    train(model, ours, range(5, 8))
    train(twin, resumed, range(5, 8))
    assert_same(model, twin)


def test_lion_steps_by_the_sign_of_its_momentum(swap):
    weight = nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    optimizer = swapline.optim.Lion([weight], lr=0.5, weight_decay=1, **swap)
    weight.grad = torch.tensor([3.0, -1e-9, 0.0])
    optimizer.step()
    assert weight.tolist() == [0, 1, 0.5]
    assert optimizer.state[weight]["exp_avg"][0] == pytest.approx(0.03)


def test_closures_hooks_later_groups_and_replaced_memory(swap, device):
    def run(package, **extra):
        model = make_model()
        optimizer = package.optim.AdamW(model.wide.parameters(), eps=1e-4, **extra)
        calls = []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        model.to(device)
        train(model, optimizer, range(2))
        optimizer.add_param_group({"params": model.sometimes.parameters(), "lr": 0.01})
        model.wide[0].weight.data = model.wide[0].weight.data.clamp(-0.01, 0.01)

        def closure():
            model.zero_grad()
            loss = model(4)
            loss.backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure) > 0
        assert len(calls) == 3
        return model

    assert_close(run(swapline, **swap), run(torch))


def test_two_parameters_on_one_memory_update_once(swap):
    first = nn.Parameter(torch.zeros(3))
    second = nn.Parameter(first.data)
    optimizer = swapline.optim.SGD([first, second], lr=1, **swap)
    (first + 2 * second).sum().backward()
    optimizer.step()
    assert first.tolist() == [-3] * 3


def test_autograd_notices_that_a_step_changed_the_weights(swap):
    weight = nn.Parameter(torch.ones(3))
    optimizer = swapline.optim.SGD([weight], **swap)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_overflows_and_unscales(unscale_first, swap, device):
    def run(package, **extra):
        model = make_model(device=device)
        optimizer = package.optim.AdamW(model.parameters(), eps=1e-4, **extra)
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(model(step) * (float("inf") if step == 2 else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
        return model, optimizer, scaler.get_scale()

    (model, optimizer, scale), (reference, _, expected) = run(swapline, **swap), run(torch)
    assert_close(model, reference)
    assert (optimizer.steps_done, scale) == (5, expected)


def test_a_gradient_that_is_not_finite_changes_nothing_and_says_so(swap):
    model = make_model()
    optimizer = swapline.optim.AdamW(model.named_parameters(), **swap)
    model(0).backward()
    model.wide[2].bias.grad[7] = float("nan")
    with pytest.warns(UserWarning, match="wide.2.bias"):
        optimizer.step()
    assert optimizer.step_skipped
    assert_same(model, make_model())


def test_data_loader_workers_come_and_go(swap):
    model, reference = make_model(), make_model()
    optimizer = swapline.optim.AdamW(model.parameters(), **swap, resume=True)
    loader = torch.utils.data.DataLoader(range(3), num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        for step in loader:
            train(model, optimizer, [int(step)])
            optimizer.checkpoint()
    train(reference, swapline.optim.AdamW(reference.parameters(), **swap), [0, 1, 2] * 2)
    assert_same(model, reference)


def test_ctrl_c_leaves_a_whole_number_of_steps(swap):
    plain = nn.Parameter(torch.zeros(3_000_000))
    transposed = nn.Parameter(torch.zeros(1000, 1000).T)
    plain.grad, transposed.grad = torch.ones_like(plain), torch.ones_like(transposed)
    optimizer = swapline.optim.SGD([plain, transposed], lr=1, momentum=1e-30, **swap)

    def step_until_interrupted(delay):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            optimizer.step()

    for attempt in range(12):
        with pytest.raises(KeyboardInterrupt):
            step_until_interrupted(0.02 + 0.003 * attempt)
        assert (plain == -optimizer.steps_done).all()
        assert (transposed == -optimizer.steps_done).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capturable": True}, "capturable"),
        ({"differentiable": True}, "differentiable"),
        ({"lr": float("nan")}, "lr"),
        ({"betas": (0.9, 1)}, "beta2"),
        ({"nvme_path": "x"}, "nvme_path"),
        ({"path": None}, "path"),
        ({"memory": "2G"}, "GiB"),
        ({"memory": "1MiB"}, "too small"),
    ],
)
def test_unsupported_options_are_refused_by_name(options, cause, swap):
    with pytest.raises(swapline.Error, match=cause):
        swapline.optim.AdamW([nn.Parameter(torch.ones(1))], **{**swap, **options})


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.ones(2, dtype=torch.float64), "float64"),
        (torch.ones(2, dtype=torch.complex64), "complex64"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.eye(2).to_sparse(), "sparse"),
    ],
)
def test_unsupported_tensors_are_refused_by_name(tensor, cause, swap, tmp_path):
    with pytest.raises(ValueError, match=f"'odd'.*{cause}"):
        swapline.optim.AdamW([("odd", nn.Parameter(tensor))], **swap)
    assert list(tmp_path.iterdir()) == []


def test_what_goes_wrong_later_is_refused_before_anything_changes(swap):
    layer, table = nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)
    before = copy.deepcopy(layer)
    optimizer = swapline.optim.AdamW([*layer.named_parameters(), ("table", table.weight)], **swap)
    layer(table(torch.tensor([1]))).sum().backward()
    with pytest.raises(swapline.Error, match=r"table.*dense"):
        optimizer.step()
    table.weight.grad = None
    table.to(torch.bfloat16)
    with pytest.raises(swapline.Error, match=r"table.*f32.*bf16"):
        optimizer.step()
    table.float()
    other = torch.optim.SGD([*layer.parameters(), table.weight], momentum=0.9, lr=0)
    other.step()
    with pytest.raises(swapline.Error, match="momentum_buffer"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(swapline.Error, match="state_dict"):
        copy.deepcopy(optimizer)
    optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(swapline.Error, match="replaced"):
        optimizer.step()
    assert_same(layer, before)
