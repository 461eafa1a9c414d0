"""What only a GPU has: streams that run behind the host, graphs and NCCL."""

import pytest
import torch
import torch.distributed as dist
from models import assert_same, make_model, train
from torch import nn
from torch.distributed.fsdp import fully_shard

import swapline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.fixture
def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def late(tensor):
    """A copy whose values arrive a tenth of a second after this returns."""
    copy = torch.zeros_like(tensor)
    if tensor.is_cuda:
        torch.cuda._sleep(200_000_000)
    return copy.copy_(tensor)


class Late(torch.autograd.Function):
    @staticmethod
    def forward(_, weight):
        return late(weight)

    @staticmethod
    def backward(_, gradient):
        return late(gradient)


@pytest.mark.usefixtures("side_stream")
@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("overlap", [None, "forward", "backward"])
def test_a_slow_side_stream_learns_the_bits_of_the_host(tmp_path, state, overlap):
    learned = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(size).bfloat16() for size in (7, 900_001, 300_000))
        model.to(device)
        options = {"lr": 0.1, "path": tmp_path, "memory": "4MiB", "state": state}
        with swapline.optim.AdamW(model.named_parameters(), **options) as optimizer:
            if overlap and device == "cuda":
                optimizer.overlap(model, in_backward=overlap == "backward")
            for _ in range(3):
                sum((Late.apply(one) * one).sum() for one in model).backward()
                optimizer.step()
                optimizer.zero_grad()
            learned.append([one.detach().cpu() for one in model])
    torch.testing.assert_close(*learned, rtol=0, atol=0)


@pytest.mark.usefixtures("side_stream")
def test_stores_and_files_follow_the_current_stream(tmp_path):
    values = torch.randn(3_000_000, device="cuda")
    with swapline.Store(tmp_path / "store") as store:
        store.put("warm", values).wait()
        store.put("t", late(values)).wait()
        out = late(-values)
        store.get("t", out).wait()
        assert torch.equal(out, values)
        out = late(-values)
        reading, consumer = store.get("t", out), torch.cuda.Stream()
        reading.order_before(consumer)
        assert not reading.done()
        with torch.cuda.stream(consumer):
            assert torch.equal(out, values)
    file = tmp_path / "weights.safetensors"
    swapline.save_checkpoint(file, {"t": late(values)})
    assert torch.equal(swapline.load_checkpoint(file, place="device")["t"], values)


def test_a_graph_of_the_passes_is_captured_and_replayed_between_steps(tmp_path):
    def open_run():
        torch.manual_seed(0)
        model = nn.Linear(1000, 1000, device="cuda")
        return model, swapline.optim.AdamW(model.parameters(), path=tmp_path, memory="4MiB")

    inputs = torch.randn(8, 1000, device="cuda")
    plain, optimizer = open_run()
    for _ in range(3):
        optimizer.zero_grad()
        plain(inputs).square().mean().backward()
        optimizer.step()

    model, optimizer = open_run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(inputs).square().mean().backward()
        with pytest.raises(swapline.Error, match="CUDA graph"):
            optimizer.step()
    for _ in range(3):
        graph.replay()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_rank_on_nccl_resumes_to_the_same_bits(tmp_path, kind):
    def open_run(seed):
        model = make_model(seed, "cuda")
        model.convolution.to(memory_format=torch.contiguous_format)
        model.empty.requires_grad_(False)
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            fully_shard(model)
        options = {"path": tmp_path / "run", "memory": "4MiB", "resume": True, "max_grad_norm": 0.1}
        return model, swapline.optim.AdamW(model.named_parameters(), **options)

    model, optimizer = open_run(0)
    train(model, optimizer, range(3))
    optimizer.checkpoint().wait()
    train(model, optimizer, [3, 4])
    optimizer.close()
    resumed, optimizer = open_run(1)
    with optimizer:
        train(resumed, optimizer, [3, 4])
    assert_same(resumed, model)
