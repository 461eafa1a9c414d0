"""Run by test_ranks.py on several numbers of ranks in turn, with one store for each kind of job."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks_worker import RULE, weights_of, wrapped

import swapline


def train(model, optimizer, steps):
    """All ranks have the same batch, so their number changes no gradient."""
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


def continues(kind, named, path, first, last):
    model = wrapped(kind, seed=0 if first == 0 else 1)
    parameters = model.named_parameters() if named else model.parameters()
    with swapline.optim.AdamW(parameters, **RULE, path=path, memory="4MiB", resume=True) as ours:
        assert (ours.steps_done, ours.extra) == (first, first or None)
        ours.overlap(model)
        train(model, ours, range(first, last))
        ours.checkpoint(extra=last)
    reference = wrapped(kind)
    train(reference, torch.optim.AdamW(reference.parameters(), **RULE), range(last))
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=2e-5)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, first, last = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    for kind in ("ddp", "fsdp"):
        for named in (True, False):
            continues(kind, named, folder / f"{kind}-{named}", first, last)
    print("all cases passed")
    dist.destroy_process_group()
