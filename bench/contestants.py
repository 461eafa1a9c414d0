"""The optimizers in the race. Each lives in a process of its own, which has its own peak memory."""

import hashlib
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import torch
from harness import Figures
from synthetic import Pace, build, finish, loss_of
from throttle import Rates, throttled

import swapline

CLIP = 1.0
STATE_BYTES = {"exact": 12, "compact": 3.0625}
STATE_OVER_BUDGET = 9


@dataclass(frozen=True)
class Case:
    shape: str
    count: int
    device: str = "cpu"

    def budget(self, state: str) -> int:
        return max(4 << 20, int(self.count * STATE_BYTES[state] / STATE_OVER_BUDGET))


class Contestant:
    """By itself it has no optimizer, and shows what the passes alone take."""

    dtype = torch.bfloat16

    def __init__(self, case: Case, folder: Path) -> None:
        self.model: Any = build(case.shape, case.count, self.dtype, case.device)
        self.count = sum(parameter.numel() for parameter in self.model.parameters())
        start = time.perf_counter()
        self.open(case, folder)
        self.iterate()
        self.setup_seconds = time.perf_counter() - start

    def open(self, case: Case, folder: Path) -> None:
        pass

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        pass

    def iterate(self) -> Figures:
        before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        loss = loss_of(self.model)
        forward = finish() - start
        self.backward(loss)
        middle, cpu = finish(), time.process_time()
        self.step()
        step, cpu = finish() - middle, time.process_time() - cpu
        self.model.zero_grad()
        after = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "forward": forward,
            "step": step,
            "iteration": time.perf_counter() - start,
            "cpu_ns": cpu / self.count * 1e9,
            "read": (after.ru_inblock - before.ru_inblock) * 512 / self.count,
            "written": (after.ru_oublock - before.ru_oublock) * 512 / self.count,
        }

    def measure(self, tokens: int = 0, forward_seconds: float = 0, warm: bool = False) -> Figures:
        """With `warm`, an iteration comes first: to leave the timed one an update to wait for, or
        to bring back the pages that the machine reclaimed during the others' turns."""
        Pace.tokens, Pace.seconds_a_weight = tokens, forward_seconds / self.count
        if warm:
            self.iterate()
        figures = self.iterate()
        self.settle()
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        return {**figures, "setup": self.setup_seconds, "peak": int(peak) * 1024}

    def settle(self) -> None:
        pass

    def digest(self) -> str:
        digest = hashlib.blake2b()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().view(torch.uint8).cpu().numpy())
        return digest.hexdigest()


class TorchInRam(Contestant):
    dtype = torch.float32  # It keeps no master for smaller weights.

    def open(self, case: Case, folder: Path) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()


class Swapline(Contestant):
    state: Literal["exact", "compact"] = "exact"
    overlaps = False
    durable = False

    def open(self, case: Case, folder: Path) -> None:
        self.optimizer = swapline.optim.AdamW(
            self.model.named_parameters(),
            lr=1e-5,
            path=folder,
            memory=case.budget(self.state),
            max_grad_norm=CLIP,
            state=self.state,
            resume=self.durable,
        )
        if self.overlaps:
            self.optimizer.overlap(self.model)

    def step(self) -> None:
        self.optimizer.step()

    def settle(self) -> None:
        self.optimizer.wait()


class Compact(Swapline):
    state = "compact"


class Overlapped(Swapline):
    overlaps = True


class DeepSpeed(Contestant):
    """ZeRO-3 with its optimizer state on NVMe, and its own CPU AdamW."""

    def __init__(self, case: Case, folder: Path) -> None:
        from deepspeed import ops

        ops.__compatible_ops__["deepspeed_shm_comm"] = False  # One rank has no use for it.
        # These compile on first use, for minutes, which is not a run's set-up.
        for builder in (ops.op_builder.CPUAdamBuilder, ops.op_builder.AsyncIOBuilder):
            builder().load(verbose=False)
        super().__init__(case, folder)

    def tune(self, config: dict[str, Any]) -> None:
        pass

    def open(self, case: Case, folder: Path) -> None:
        import deepspeed

        backend = "gloo" if case.device == "cpu" else "nccl"
        torch.distributed.init_process_group(
            backend, init_method=f"file://{folder}/rendezvous", rank=0, world_size=1
        )
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "gradient_clipping": CLIP,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
            "zero_optimization": {
                "stage": 3,
                "offload_optimizer": {"device": "nvme", "nvme_path": str(folder)},
            },
        }
        self.tune(config)
        self.model, *_ = deepspeed.initialize(
            model=self.model, model_parameters=self.model.parameters(), config=config
        )

    def backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)

    def step(self) -> None:
        self.model.step()


class TunedDeepSpeed(DeepSpeed):
    def tune(self, config: dict[str, Any]) -> None:
        zero = config["zero_optimization"]
        zero["sub_group_size"] = 16_000_000
        zero["offload_optimizer"].update(pipeline_read=True, pipeline_write=True, buffer_count=12)
        zero["offload_optimizer"]["pin_memory"] = Pace.noise.is_cuda
        config["aio"] = {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2}


def deepspeeds_best(results: Mapping[str, Figures], key: str) -> float:
    """Settings that win on one drive can lose to the defaults on another."""
    return min(one[key] for name, one in results.items() if name.startswith("DeepSpeed"))


_own: list[Contestant] = []


def _enter(kind: type[Contestant], case: Case, folder: Path) -> None:
    os.environ.update(DS_ACCELERATOR=case.device, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For DeepSpeed's ninja.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Logs stay out of the tables.
    _own.append(kind(case, folder))


def _call(method: str, limited: Path | None, arguments: dict[str, Any]) -> Any:
    with throttled({limited: Rates()}) if limited else nullcontext():
        return getattr(_own[0], method)(**arguments)


class Lane:
    """A contestant's process and its folder."""

    def __init__(self, kind: type[Contestant], case: Case, directory: Path) -> None:
        self._folder = tempfile.TemporaryDirectory(dir=directory.resolve())
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self._process.submit(_enter, kind, case, Path(self._folder.name)).result()

    def runner(
        self, method: str = "measure", limited: bool = False, **arguments: Any
    ) -> Callable[[], Any]:
        drive = Path(self._folder.name) if limited else None
        return lambda: self._process.submit(_call, method, drive, arguments).result()

    def close(self) -> None:
        self._process.shutdown()
        self._folder.cleanup()
