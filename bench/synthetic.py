"""Models whose passes compute for real, wait as a GPU's host would, or take no time."""

import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Pace:
    """How this process's models run. With no tokens, they only wait."""

    tokens = 0
    seconds_a_weight = 0.0  # In the forward pass. The backward pass takes twice that.
    noise = torch.empty(0)


def finish() -> float:
    """The time, once the GPU has caught up."""
    if Pace.noise.is_cuda:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


@cache
def _matrix_and_its_seconds() -> tuple[torch.Tensor, float]:
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=Pace.noise.device)
    for _ in range(2):
        start = finish()
        for _ in range(200):
            torch.mm(matrix, matrix)
    return matrix, (finish() - start) / 200


def _spend(seconds: float) -> None:
    """A GPU is given that much work, and the host runs ahead of it."""
    if not (Pace.noise.is_cuda and seconds):
        time.sleep(seconds)
        return
    matrix, each = _matrix_and_its_seconds()
    for _ in range(round(seconds / each)):
        torch.mm(matrix, matrix)


class _Waiting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: int, value: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.work, ctx.shapes = work, [weight.shape for weight in weights]
        _spend(work * Pace.seconds_a_weight)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _spend(2 * ctx.work * Pace.seconds_a_weight)
        gradients = [Pace.noise[: shape.numel()].view(shape).clone() for shape in ctx.shapes]
        return None, incoming, *gradients


def _wait(work: int, value: torch.Tensor, module: nn.Module) -> torch.Tensor:
    result: torch.Tensor = _Waiting.apply(work, value, *module.parameters())
    return result


class _ProductInFloat(torch.autograd.Function):
    """On a CPU without bf16 instructions, torch's own backward pass takes many minutes."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(value, weight)
        return (value.float() @ weight.float().T).to(value.dtype)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        value, weight = ctx.saved_tensors
        wide = incoming.float()
        return (wide @ weight.float()).to(value.dtype), (wide.T @ value.float()).to(weight.dtype)


class Dense(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not Pace.tokens:
            return _wait(self.in_features * self.out_features, input, self)
        cut = input[..., : self.in_features]  # There is no attention to narrow it.
        if cut.is_cuda:
            return super().forward(cut)
        product: torch.Tensor = _ProductInFloat.apply(cut, self.weight)
        return product if self.bias is None else product + self.bias


class Norm(nn.LayerNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) if Pace.tokens else _wait(0, input, self)


class Embedding(nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not Pace.tokens:
            return _wait(0, input, self)
        return functional.embedding(
            torch.arange(Pace.tokens, device=input.device) * 7 % self.num_embeddings, self.weight
        )


def _transformer(count: int) -> Iterator[nn.Module]:
    blocks = max(2, round(count ** (1 / 3) / 45))
    width = 64
    while (12 * blocks + 16) * width**2 < count:
        width += 16
    embedding, head = Embedding(16 * width, width), Dense(width, 16 * width, bias=False)
    head.weight = embedding.weight
    yield embedding
    for _ in range(blocks):
        yield from (Norm(width), Dense(width, 3 * width), Dense(width, width))
        yield from (Norm(width), Dense(width, 4 * width), Dense(4 * width, width))
    yield head


def _uniform(count: int) -> Iterator[nn.Module]:
    layers = 12
    width = int((count / layers) ** 0.5) + 1
    return (Dense(width, width, bias=False) for _ in range(layers))


def build(shape: str, count: int, dtype: torch.dtype, device: str) -> nn.Sequential:
    """At least `count` parameters, with the same random values every time."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    with torch.device("meta"):
        model = nn.Sequential(*(_transformer if shape == "transformer" else _uniform)(count))
    torch.set_default_dtype(torch.float32)
    largest = max(parameter.numel() for parameter in model.parameters())
    Pace.noise = torch.empty(largest, dtype=dtype, device=device).uniform_(-0.03, 0.03)
    for parameter in model.parameters():
        values = Pace.noise[: parameter.numel()].view(parameter.shape).clone()
        torch.utils.swap_tensors(parameter, nn.Parameter(values))
    return model


def loss_of(model: Any) -> torch.Tensor:
    output: torch.Tensor = model(Pace.noise.new_zeros(1))
    return output.square().mean()
