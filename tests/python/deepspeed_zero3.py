"""An ordinary DeepSpeed script, which knows nothing of Swapline. Saves what each config learns."""

import os
import sys
from pathlib import Path

import deepspeed
import torch

STEPS = 4


def train(zero, nvme_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(37, 1001),
        torch.nn.Tanh(),
        torch.nn.Linear(1001, 1001),
        torch.nn.Tanh(),
        torch.nn.Linear(1001, 777),
        torch.nn.Tanh(),
        torch.nn.Linear(777, 3),
    )
    initial = [parameter.detach().clone() for parameter in model.parameters()]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 500_000,
            "reduce_bucket_size": 2_000_000,
            **zero,
        },
        "aio": {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(1 + torch.distributed.get_rank())
    for _ in range(STEPS):
        engine.backward((engine(torch.randn(4, 37).to(engine.device)) - 1).square().mean())
        engine.step()
    weights = []
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights.append(parameter.detach().to("cpu", copy=True))
    swapper = getattr(engine.optimizer, "optimizer_swapper", None)
    handle = getattr(swapper, "aio_handle", None) or getattr(swapper, "read_aio_handle", None)
    return {
        "initial": initial,
        "weights": weights,
        "op": type(handle).__module__,
        "swapped_parameters": len(list(nvme_path.rglob("*_param.tensor.swp"))),
        "swapped_bytes": sum(file.stat().st_size for file in nvme_path.rglob("*.swp")),
    }


def main():
    folder = Path(sys.argv[1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "gloo" if os.environ["DS_ACCELERATOR"] == "cpu" else "nccl"
    torch.distributed.init_process_group(
        backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks
    )
    deepspeed.init_distributed(backend)

    def nvme(name, **more):
        return {"device": "nvme", "nvme_path": str(folder / name), **more}

    configs = {
        "cpu": {"offload_optimizer": {"device": "cpu"}},
        "optimizer": {"offload_optimizer": nvme("optimizer")},
        "pipelined": {
            "offload_optimizer": nvme(
                "pipelined", pipeline_read=True, pipeline_write=True, buffer_count=12
            )
        },
        "parameters": {
            "offload_optimizer": nvme("parameters"),
            "offload_param": nvme("parameters", buffer_size=2_000_000, max_in_cpu=0),
        },
    }
    results = {name: train(zero, folder / name) for name, zero in configs.items()}
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
