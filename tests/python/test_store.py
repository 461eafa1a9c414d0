import gc
import pickle
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch

import swapline


@pytest.fixture
def store(tmp_path):
    with swapline.Store(tmp_path, memory="16MiB") as opened:
        yield opened


def raw(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def test_it_needs_no_torch(environment, tmp_path):
    program = f"""
import sys, numpy, swapline
with swapline.Store({str(tmp_path)!r}) as store:
    store.put("a", numpy.arange(5.0)).wait()
out = numpy.empty(5)
swapline.Store({str(tmp_path)!r}).get("a", out).wait()
print(out.sum(), "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["10.0", "False"]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int64,
        torch.uint8,
        torch.complex64,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
    ],
)
def test_tensors_of_any_type_and_shape_come_back(store, dtype, device):
    for shape in [(), (0, 3), (1001, 333)]:
        tensor = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).random_(0, 256)
        out = torch.empty(shape, dtype=dtype, device=device)
        store.put("t", tensor.to(device)).wait()
        store.get("t", out).wait()
        assert torch.equal(raw(out), raw(tensor))
        assert store.info("t")[1] == list(shape)


def test_a_stream_can_be_ordered_after_host_memory_only_by_waiting(store):
    handle = store.put("t", torch.randn(5_000_000))
    with pytest.raises(swapline.Error, match="not str"):
        handle.order_before("default")
    handle.order_before(0)
    assert handle.done()


def test_awkward_sources_are_stored_by_value(store):
    base = torch.randn(40, 30)
    sources = {
        "transposed": base.T,
        "strided": base[::2, 1::3],
        "expanded": base[0].expand(5, 30),
        "parameter": torch.nn.Parameter(base),
        "conjugated": torch.randn(9, dtype=torch.complex64).conj(),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
    }
    store.put_many({**sources, "numpy": base.numpy().T, "bytes": b"abc"}).wait()
    outs = {name: torch.empty(one.shape, dtype=one.dtype) for name, one in sources.items()}
    text, array = bytearray(3), np.empty((30, 40), np.float32)
    store.get_many({**outs, "numpy": array, "bytes": text}).wait()
    assert all(torch.equal(outs[name], source) for name, source in sources.items())
    assert np.array_equal(array, base.numpy().T)
    assert text == b"abc"


def test_bad_arrays_are_refused_by_name(store):
    store.put("t", torch.ones(4, 4)).wait()
    frozen = np.ones((4, 4), np.float32)
    frozen.flags.writeable = False
    for out, cause in [
        (torch.ones(4, 4).T, "contiguous"),
        (frozen, "writable"),
        (torch.ones(3), "f32.4, 4."),
    ]:
        with pytest.raises(swapline.Error, match=f'"t".*{cause}'):
            store.get("t", out)
    for source in [torch.empty(3, device="meta"), torch.eye(3).to_sparse(), [1, 2], None]:
        with pytest.raises((swapline.InvalidArgumentError, TypeError)):
            store.put("bad", source)
    assert store.ids() == ["t"]
    with pytest.raises(swapline.Error) as caught:
        store.erase("é\n")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.id) == ("unknown_id", "é\n")


def test_ranges_prefetch_and_checkpoints(store):
    store.put("t", np.arange(10)).wait()
    store.commit("first", extra=b"\0\xff")
    store.put("t", np.array([-1, -2]), first=4).wait()
    store.commit()
    store.prefetch("t")
    out = np.empty(4, np.int64)
    store.get("t", out, first=3).wait()
    assert out.tolist() == [3, -1, -2, 6]
    store.roll_back("first")
    store.get("t", out, first=3).wait()
    assert (out.tolist(), store.extra) == ([3, 4, 5, 6], b"\0\xff")
    assert [one["name"] for one in store.checkpoints()] == ["first"]


def test_only_a_clean_close_commits(tmp_path):
    def fail_midway():
        with swapline.Store(tmp_path) as store:
            store.put("lost", b"x")
            raise KeyError

    with pytest.raises(KeyError):
        fail_midway()
    with swapline.Store([tmp_path]) as store:
        store.put("kept", b"x")
        assert "lost" not in store
    assert swapline.Store(tmp_path).ids() == ["kept"]
    with pytest.raises(swapline.Error, match="closed"):
        store.ids()


def test_the_last_reference_can_go_mid_write_and_waiting_frees_the_gil(store):
    tensor = torch.full((50_000_000,), 7, dtype=torch.uint8)
    handle = store.put("t", tensor)
    tensor.data = torch.empty(0, dtype=torch.uint8)
    del tensor
    gc.collect()
    torch.zeros(50_000_000, dtype=torch.uint8)
    waiters = [threading.Thread(target=handle.wait) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    for waiter in waiters:
        waiter.join()
    out = torch.empty(50_000_000, dtype=torch.uint8)
    store.get("t", out).wait()
    assert (out == 7).all()


def test_a_large_batch_sets_off_few_collections_and_leaves_the_collector_as_it_was(store):
    batch = {str(index): one for index, one in enumerate(torch.arange(20_000.0).split(1))}
    before = gc.get_stats()[0]["collections"]
    store.put_many(types.MappingProxyType(batch)).wait()
    assert gc.get_stats()[0]["collections"] - before < 5
    with pytest.raises(swapline.Error, match="bad"):
        store.put_many({"bad": None})
    assert gc.isenabled()

    gc.disable()
    try:
        out = torch.empty(1)
        store.get_many({"19999": out}).wait()
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert out.item() == 19999
