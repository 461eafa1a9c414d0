"""Contestants that save and resume, and one that offloads activations."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from contestants import Case, Contestant, Swapline
from harness import Figures
from synthetic import Pace, finish, loss_of

import swapline


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Saving(Swapline):
    """Its checkpoints come seldom, so each has the whole cache to write."""

    durable = True

    def open(self, case: Case, folder: Path) -> None:
        self.case, self.folder = case, folder
        super().open(case, folder)

    def save(self) -> Figures:
        self.iterate()
        before, start = self.optimizer.stats()["bytes_written"], time.perf_counter()
        handle = self.optimizer.checkpoint()
        blocked = time.perf_counter() - start
        handle.wait()
        durable = time.perf_counter() - start
        written = (self.optimizer.stats()["bytes_written"] - before) / self.count
        self.optimizer.close()
        resume = timed(lambda: self.open(self.case, self.folder))
        return {"blocked": blocked, "durable": durable, "written": written, "resume": resume}


class SavingCompact(Saving):
    state = "compact"


class TorchSave(Contestant):
    """The same state: the weights, an fp32 master and two moments."""

    def open(self, case: Case, folder: Path) -> None:
        self.file = folder / "checkpoint.pt"
        self.state = [
            (parameter.detach(), *(torch.rand(parameter.shape) for _ in range(3)))
            for parameter in self.model.parameters()
        ]

    def save(self) -> Figures:
        self.file.unlink(missing_ok=True)
        blocked = timed(lambda: torch.save(self.state, self.file))
        with self.file.open("rb") as file:
            synced = timed(lambda: os.fsync(file))
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return {
            "blocked": blocked,
            "durable": blocked + synced,
            "written": self.file.stat().st_size / self.count,
            "resume": timed(lambda: torch.load(self.file)),
        }


class Activations(Contestant):
    def open(self, case: Case, folder: Path) -> None:
        self.offload = swapline.offload_activations(folder, memory="32MiB")

    def passes(self, tokens: int, offloads: bool) -> Figures:
        Pace.tokens = tokens
        before, start = self.offload.stats()["bytes_written"], time.perf_counter()
        with self.offload if offloads else nullcontext():
            loss = loss_of(self.model)
        loss.backward()
        seconds = finish() - start
        self.model.zero_grad()
        return {"seconds": seconds, "written": self.offload.stats()["bytes_written"] - before}
