import torch
from torch import nn


class Awkward(nn.Module):
    """Has a tied, a frozen, an empty, a channels-last and a sometimes unused parameter."""

    def __init__(self, width=301):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.convolution = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.wide = nn.Sequential(nn.Linear(width, 1001), nn.Tanh(), nn.Linear(1001, width))
        self.sometimes = nn.Linear(width, width)
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.empty = nn.Parameter(torch.empty(0, 4))
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, step, rank=0):
        generator = torch.Generator().manual_seed(2 * step + rank)
        tokens = torch.randint(50, (2, 3, 4), generator=generator).to(self.frozen.device)
        hidden = self.wide(self.convolution(self.embedding(tokens))) + self.frozen
        if step % 3 == 1:
            hidden = hidden + self.sometimes(hidden)
        logits = self.head(hidden).float() / 30 + self.empty.sum()
        return nn.functional.cross_entropy(logits.flatten(0, 2), tokens.flatten())


def make_model(seed=0, device="cpu", dtype=torch.float32):
    torch.manual_seed(seed)
    return Awkward().to(device, dtype)


def train(model, optimizer, steps, scheduler=None, clip=None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_close(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-4, atol=2e-5)


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
