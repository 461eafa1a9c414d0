import contextlib
import errno
import gc
import importlib.util
import os
import resource
import shutil
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import swapline
from swapline.deepspeed import async_io

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed is not installed"
)

SETTINGS = (1 << 20, 32, False, True)
OURS = "swapline.deepspeed.async_io"


@pytest.fixture
def handle():
    return async_io.aio_handle(*SETTINGS, 2)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tensor.swp"


@pytest.fixture
def child_environment(environment, tmp_path):
    return {
        **environment,
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions"),
    }


@pytest.fixture
def python(child_environment, tmp_path):
    def run(*args, code=0, **variables):
        done = subprocess.run(
            [sys.executable, *map(str, args)],
            env={**child_environment, **variables},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert not (tmp_path / "extensions").exists(), "DeepSpeed compiled an op of its own"
        return done.stdout + done.stderr

    return run


def random_bytes(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


def pinned_copy(handle, data):
    return handle.new_cpu_locked_tensor(data.numel(), data).copy_(data)


def content(tensor):
    return tensor.cpu().numpy().tobytes()


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [0, 1, 511, 1000, 4097, 16384, (9 << 20) + 3])
def test_any_length_makes_a_plain_file(handle, file, size, pinned):
    data, out = random_bytes(size), random_bytes(size)
    if pinned:
        data, out = pinned_copy(handle, data), pinned_copy(handle, out)
    assert handle.async_pwrite(data, str(file), 0) == 0
    assert handle.wait() == 1
    assert file.read_bytes() == content(data)
    assert handle.async_pread(out, str(file), 0) == 0
    assert handle.wait() == 1
    assert torch.equal(out, data)


@pytest.mark.parametrize(
    ("write", "read", "more", "result"),
    [
        ("write", "read", (True,), 0),
        ("pwrite", "pread", (True, False), 1),
        ("sync_pwrite", "sync_pread", (), 1),
    ],
)
def test_synchronous_calls_at_an_offset(handle, file, device, write, read, more, result):
    before = content(random_bytes(20_000))
    file.write_bytes(before)
    data = torch.randn(1001, device=device)
    out = torch.empty_like(data)
    assert getattr(handle, write)(data, str(file), *more, 777) == result
    assert file.read_bytes() == before[:777] + content(data) + before[777 + data.nbytes :]
    assert getattr(handle, read)(out, str(file), *more, file_offset=777) == result
    assert torch.equal(out, data)


def test_whole_file_functions(file):
    data = torch.randn(1001).bfloat16()
    out = torch.empty_like(data)
    assert async_io.aio_write(data, str(file), *SETTINGS, True) == 0
    assert async_io.aio_read(out, str(file), *SETTINGS, True) == 0
    assert torch.equal(out, data)
    with pytest.raises(ValueError, match="has 2002 bytes, but the buffer has 2000"):
        async_io.aio_read(out[1:], str(file), *SETTINGS, False)


def test_settings_are_reported_back():
    handle = async_io.aio_handle(4096, 7, single_submit=True, intra_op_parallelism=3)
    assert (handle.get_block_size(), handle.get_queue_depth()) == (4096, 7)
    assert (handle.get_single_submit(), handle.get_overlap_events()) == (True, False)
    assert (handle.get_intra_op_parallelism(), handle.get_alignment()) == (3, 1536)


def test_wait_counts_what_was_pending(handle, tmp_path):
    assert handle.wait() == 0
    assert handle.pwrite(random_bytes(5), tmp_path / "a", False, **{"async": True}) == 0
    assert handle.write(random_bytes(5), tmp_path / "b", False) == 0
    assert handle.sync_pwrite(random_bytes(5), tmp_path / "c") == 2
    assert handle.wait() == 0


def test_pinned_tensors(handle):
    tensor = handle.new_cpu_locked_tensor(1001, torch.empty(0, dtype=torch.bfloat16)).fill_(3)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 4096) == ((1001,), torch.bfloat16, 0)
    other = async_io.aio_handle()
    assert other.is_pinned(tensor[5:9])
    assert not other.is_pinned(tensor.clone())
    assert not other.free_cpu_locked_tensor(tensor[5:9])
    assert other.free_cpu_locked_tensor(tensor)
    assert not handle.free_cpu_locked_tensor(tensor)
    assert not handle.is_pinned(tensor)
    assert (tensor == 3).all()


def test_strided_tensors_and_parameters(handle, file):
    data = torch.nn.Parameter(torch.randn(33, 17))
    out = torch.nn.Parameter(torch.zeros(33, 17))
    handle.async_pwrite(data.t(), file)
    handle.async_pread(out.t(), file)
    assert handle.wait() == 2
    assert file.read_bytes() == content(data.detach().t())
    assert torch.equal(out, data)


def test_an_unpinned_tensor_may_be_reused_at_once(handle, file, device):
    data = random_bytes(32 << 20).to(device)
    expected = content(data)
    handle.async_pwrite(data, file)
    data.zero_()
    handle.wait()
    assert file.read_bytes() == expected


def test_tensors_dropped_or_rebound_mid_write(handle, tmp_path):
    data = random_bytes(32 << 20)
    dropped, rebound = pinned_copy(handle, data), pinned_copy(handle, data)
    handle.async_pwrite(dropped, tmp_path / "dropped")
    handle.async_pwrite(rebound, tmp_path / "rebound")
    handle.free_cpu_locked_tensor(dropped)
    del dropped
    rebound.data = random_bytes(0)
    gc.collect()
    assert handle.wait() == 2
    assert (tmp_path / "dropped").read_bytes() == content(data)
    assert (tmp_path / "rebound").read_bytes() == content(data)


def test_dropping_the_handle_finishes_its_writes(file):
    data = random_bytes(8 << 20)
    async_io.aio_handle().async_pwrite(data, file)
    assert file.read_bytes() == content(data)


def test_conflicting_operations_take_effect_in_order(handle, tmp_path):
    large = pinned_copy(handle, random_bytes(16 << 20))
    small = pinned_copy(handle, random_bytes(4096))
    out = pinned_copy(handle, torch.zeros_like(large))
    handle.async_pwrite(large, tmp_path / "a")
    handle.async_pwrite(small, tmp_path / "a", large.numel() - 4096)
    handle.async_pread(out, tmp_path / "a")
    handle.async_pread(out[-8192:-4096], tmp_path / "a")
    handle.async_pwrite(out, tmp_path / "b")
    assert handle.wait() == 5
    expected = torch.cat([large[:-8192], large[:4096], small])
    assert (tmp_path / "b").read_bytes() == content(expected)


def test_2000_pending_operations_with_1024_descriptors(handle, tmp_path):
    data = pinned_copy(handle, random_bytes(2000 * 4096))
    out = torch.zeros_like(data)
    with limited(resource.RLIMIT_NOFILE, 1024):
        for start, tensor in ((handle.async_pwrite, data), (handle.async_pread, out)):
            for index, part in enumerate(tensor.split(4096)):
                assert start(part, f"{tmp_path}/{index}", 0) == 0
            assert handle.wait() == 2000
    assert torch.equal(out, data)


def test_writing_to_a_descriptor_that_is_then_closed_and_renamed(handle, file):
    data = pinned_copy(handle, random_bytes(2000 * 1001))
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)
    with limited(resource.RLIMIT_NOFILE, 1024):
        for index, part in enumerate(data.split(1001)):
            assert handle.async_pwrite(part, fd=descriptor, file_offset=index * 1001) == 0
        os.close(descriptor)
        renamed = file.rename(file.with_name("renamed"))
        assert handle.wait() == 2000
    assert renamed.read_bytes() == content(data)


def test_threads_share_a_handle(handle, tmp_path):
    def round_trip(index):
        data = torch.full((5000,), index)
        out = torch.empty_like(data)
        handle.sync_pwrite(data, tmp_path / str(index))
        handle.sync_pread(out, tmp_path / str(index))
        return torch.equal(out, data)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(100)))


def test_wait_raises_a_failure_once_and_finishes_the_rest(handle, tmp_path):
    data = random_bytes(1000)
    handle.async_pwrite(data, tmp_path / "missing/first")
    for index in range(200):
        assert handle.async_pwrite(data, tmp_path / str(index)) == 0
    with pytest.raises(RuntimeError, match="missing/first") as caught:
        handle.wait()
    assert isinstance(caught.value, swapline.Error)
    assert caught.value.errno == errno.ENOENT
    assert all((tmp_path / str(index)).read_bytes() == content(data) for index in range(200))
    assert handle.wait() == 0


def test_a_short_file_is_an_error(handle, file):
    file.write_bytes(bytes(999))
    with pytest.raises(swapline.Error, match=r"tensor\.swp.*truncated"):
        handle.sync_pread(random_bytes(1000), file)


def test_validation_notices_a_difference(handle, file):
    data = pinned_copy(handle, random_bytes(4096))
    handle.pwrite(data, file, True, True)
    deadline = time.monotonic() + 30
    while not file.exists() or file.read_bytes() != content(data):
        assert time.monotonic() < deadline
    data += 1
    with pytest.raises(swapline.Error, match=r"validation failed.*tensor\.swp"):
        handle.wait()


@pytest.mark.parametrize("by_descriptor", [False, True])
def test_a_refused_write_names_the_file(handle, file, by_descriptor):
    with file.open("wb") as opened, limited(resource.RLIMIT_FSIZE, 1 << 20):
        handle.async_pwrite(random_bytes(8 << 20), opened.fileno() if by_descriptor else file)
        with pytest.raises(swapline.Error, match=r"tensor\.swp") as caught:
            handle.wait()
    assert (caught.value.errno, caught.value.file) == (errno.EFBIG, str(file))


FILL_THE_DISK = """
import sys, torch
from swapline.deepspeed import async_io
handle = async_io.aio_handle()
try:
    handle.sync_pwrite(torch.ones(1 << 20), sys.argv[1])
except async_io.TransferError as error:
    print(error.errno, error)
"""


def test_a_full_disk_names_the_file(file, child_environment):
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, file.parent]
    if not shutil.which("unshare") or subprocess.call([*on_small_disk, "true"]) != 0:
        pytest.skip("a private tmpfs cannot be mounted")
    command = [*on_small_disk, sys.executable, "-c", FILL_THE_DISK, file]
    output = subprocess.check_output(command, env=child_environment, text=True)
    assert output.startswith(f"{errno.ENOSPC} ")
    assert str(file) in output


def test_bad_input(handle, file):
    data = random_bytes(8)
    file.touch()
    with pytest.raises(ValueError, match="queue_depth must be positive"):
        async_io.aio_handle(queue_depth=0)
    with pytest.raises(ValueError, match="must be a tensor, not bytes"):
        handle.async_pwrite(b"data", file)
    with pytest.raises(ValueError, match="file_offset"):
        handle.async_pread(data, file, -1)
    with file.open("rb") as opened, pytest.raises(ValueError, match="not open for writing"):
        handle.async_pwrite(data, opened.fileno())
    with pytest.raises(ValueError, match="8 bytes into 7"):
        async_io.deepspeed_memcpy(data[1:], data)
    assert handle.wait() == 0


def test_copies_and_checksums():
    data = torch.randn(1001)
    out = torch.empty_like(data)
    assert async_io.deepspeed_memcpy(out, data) == 0
    assert torch.equal(out, data)
    source, target = random_bytes(5000), random_bytes(5000)
    assert async_io.copy_crc32(target, source, 7, True) == zlib.crc32(content(source), 7)
    assert async_io.crc32(target) == zlib.crc32(content(source))


def test_the_launcher_keeps_arguments_status_and_sitecustomize(python, environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    script = tmp_path / "script.py"
    script.write_text("import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(3)")
    path = f"{environment['PYTHONPATH']}:{tmp_path}"
    output = python("-m", "swapline.deepspeed", script, "--flag", code=3, PYTHONPATH=path)
    assert output == "customized\ncustomized\n['--flag'] False\n"
    assert "'absent' is neither" in python("-m", "swapline.deepspeed", "absent", code=1)


INSTALL_THEN_SAVE = """
import multiprocessing, sys, torch, swapline

def op_name():
    from deepspeed.ops.aio import AsyncIOBuilder
    assert AsyncIOBuilder().is_compatible()
    return AsyncIOBuilder().load(verbose=False).__name__

if __name__ == "__main__":
    swapline.deepspeed.install()
    swapline.deepspeed.install()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("ops:", op_name(), pool.apply(op_name))

    from deepspeed.io import FastFileWriter, FastFileWriterConfig
    from deepspeed.ops.op_builder import AsyncIOBuilder
    handle = AsyncIOBuilder().load().aio_handle()
    buffer = handle.new_cpu_locked_tensor(1 << 20, torch.empty(0, dtype=torch.uint8))
    writer = FastFileWriter(sys.argv[1], FastFileWriterConfig(handle, buffer))
    torch.save(torch.arange(1_000_003), writer)
    writer.close()
"""


def test_install_reaches_spawned_workers_and_the_checkpoint_writer(python, file, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(INSTALL_THEN_SAVE)
    assert f"ops: {OURS} {OURS}" in python(script, file)
    assert torch.equal(torch.load(file), torch.arange(1_000_003))


def test_ds_io(python, tmp_path):
    folder = tmp_path / "drive"
    folder.mkdir()
    arguments = ["--folder", folder, "--io_size", "1000001", "--loops", "2", "--validate"]
    assert "E2E Write Speed" in python("-m", "swapline.deepspeed", "ds_io", *arguments)
    assert [file.stat().st_size for file in folder.iterdir()] == [1_000_001]


@pytest.mark.parametrize("ranks", [1, 2])
def test_zero3_learns_the_same_weights_as_with_cpu_offload(
    child_environment, tmp_path, ranks, device
):
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    child_environment.update(DS_ACCELERATOR=device, NCCL_SOCKET_IFNAME="lo")
    script = Path(__file__).with_name("deepspeed_zero3.py")
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "swapline.deepspeed", script, tmp_path],
            env={**child_environment, "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(ranks)},
        )
        for rank in map(str, range(ranks))
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()

    results = torch.load(tmp_path / "rank0.pt")
    reference = results.pop("cpu")
    assert not any(map(torch.equal, reference["initial"], reference["weights"]))
    assert list(results) == ["optimizer", "pipelined", "parameters"]
    assert results["parameters"]["swapped_parameters"] >= 2 * ranks
    for name, result in results.items():
        assert result["op"] == OURS, name
        assert result["swapped_bytes"] > 12 * 1001 * 1001, name
        torch.testing.assert_close(result["weights"], reference["weights"], rtol=0, atol=0)
