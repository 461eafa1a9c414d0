import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import swapline
from swapline import Split, load_checkpoint, save_checkpoint

theirs = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
BYTE_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALED = [getattr(torch, n) for n in ("float8_e8m0fnu", "float4_e2m1fn_x2") if hasattr(torch, n)]


def bytes_of(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bytes_of(actual[name]), bytes_of(tensor)), name


def evict(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 10)
        self.head.weight = self.embedding.weight


def on_meta(make, *args):
    with torch.device("meta"):
        return make(*args)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture(scope="module")
def gpt2():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def gpt2_shards(gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    gpt2.save_pretrained(folder, max_shard_size="60MB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


def test_every_type_passes_to_and_from_the_safetensors_package(file, device):
    types = [*FLOATS, *BYTE_FLOATS, *INTEGERS, *SCALED, torch.complex64]
    tensors = {
        str(dtype): torch.randint(256, (7, 33 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        for dtype in types
    }
    tensors |= {"bool": torch.rand(5) > 0.5, "scalar": torch.tensor(2.5), "é/": torch.empty(0, 3)}
    theirs.save_file(tensors, file)
    loaded = load_checkpoint(file, place=device)
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert_same(loaded, tensors)
    save_checkpoint(file, loaded, metadata={"step": "3"})
    assert_same(theirs.load_file(file), tensors)
    assert theirs.safe_open(file, "pt").metadata() == {"format": "pt", "step": "3"}


@pytest.mark.parametrize("target", FLOATS + BYTE_FLOATS, ids=str)
def test_conversion_rounds_as_torch_does(file, target):
    codes = torch.arange(1 << 16, dtype=torch.int32)
    tensors = {str(dtype): codes.to(torch.uint8)[:256].view(dtype) for dtype in BYTE_FLOATS}
    tensors |= {str(dtype): codes.to(torch.int16).view(dtype) for dtype in FLOATS[2:]}
    wide = (torch.randn(50_000) * 2.0 ** torch.randint(-30, 30, (50_000,))).double()
    theirs.save_file(tensors | {"f64": wide, "f32": wide.float(), "count": codes}, file)
    loaded = load_checkpoint(file, dtype=target)
    assert loaded.pop("count").dtype == torch.int32
    for name, tensor in (tensors | {"f64": wide, "f32": wide.float()}).items():
        assert loaded[name].dtype == target
        actual, expected = loaded[name].double(), tensor.to(target).double()
        if target == torch.float8_e4m3fn:  # Newer versions of torch hide an overflow.
            expected[tensor.float().abs() > 464] = torch.nan
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=name)


def test_f64_is_rounded_only_once(file):
    near_ties = [1 + 2**-8 + 2**-40, -1 - 3 * 2**-8 + 2**-40, 1e300, 1e-300]
    theirs.save_file({"w": torch.tensor(near_ties, dtype=torch.float64)}, file)
    rounded = load_checkpoint(file, dtype=torch.bfloat16)["w"]
    assert rounded.tolist() == [1 + 2**-7, -1 - 2**-7, torch.inf, 0]


def test_two_tensor_parallel_ranks_reproduce_gpt2s_layers(gpt2, gpt2_shards):
    heads = gpt2.config.n_head
    splits = {
        "*.c_attn.weight": Split(1, heads=[heads] * 3),
        "*.c_attn.bias": Split(0, heads=[heads] * 3),
        "*.c_fc.weight": "columns",
        "*.c_fc.bias": "rows",
        "*.c_proj.weight": "rows",
        "*.wte.weight": "rows",
    }
    evict(gpt2_shards)
    ranks = [load_checkpoint(gpt2_shards, rank=r, world_size=2, splits=splits) for r in (0, 1)]

    def attention(w, at, x):
        fused = x @ w[f"{at}.c_attn.weight"] + w[f"{at}.c_attn.bias"]
        q, k, v = fused.unflatten(-1, (3, heads // 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2) @ w[f"{at}.c_proj.weight"]

    def mlp(w, at, x):
        hidden = x @ w[f"{at}.c_fc.weight"] + w[f"{at}.c_fc.bias"]
        return nn.functional.gelu(hidden, approximate="tanh") @ w[f"{at}.c_proj.weight"]

    seen = {}
    hooks = [
        module.register_forward_hook(lambda _, x, y, at=at: seen.update({at: (x[0], y)}))
        for at, module in gpt2.named_modules()
        if at.endswith((".attn", ".mlp", "lm_head"))
    ]
    with torch.no_grad():
        gpt2(torch.randint(50257, (2, 9)))
    for hook in hooks:
        hook.remove()
    x, logits = seen.pop("lm_head")
    parts = [x @ w["transformer.wte.weight"].T for w in ranks]
    torch.testing.assert_close(torch.cat(parts, -1), logits, rtol=1e-4, atol=1e-3)
    assert len(seen) == 2 * gpt2.config.n_layer
    for at, (x, y) in seen.items():
        layer, expected = (attention, y[0]) if at.endswith("attn") else (mlp, y)
        total = sum(layer(w, at, x) for w in ranks) + ranks[0][f"{at}.c_proj.bias"]
        torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-3)


def test_without_splits_each_rank_reads_only_its_flat_slices(gpt2, gpt2_shards):
    def read_from_drive():
        with open("/proc/self/io") as counters:
            return int(dict(line.split(": ") for line in counters)["read_bytes"])

    evict(gpt2_shards)
    before = read_from_drive()
    ranks = [load_checkpoint(gpt2_shards, rank=rank, world_size=5) for rank in range(5)]
    read = read_from_drive() - before
    for name, whole in gpt2.named_parameters():
        assert all(map(torch.equal, (w[name] for w in ranks), whole.flatten().chunk(5)))
    assert read < 1.03 * sum(one.nbytes for one in gpt2.parameters())


def test_grouped_query_attention_is_split_by_heads(file):
    q, k, v = torch.randn(8, 3, 5), torch.randn(2, 3, 5), torch.randn(2, 3, 5)
    theirs.save_file({"qkv": torch.cat([q, k, v]).flatten(0, 1), "norm": torch.ones(5)}, file)
    for rank in range(4):
        ours = load_checkpoint(file, rank=rank, world_size=4, splits={"qkv": Split(0, (8, 2, 2))})
        heads = [q[2 * rank], q[2 * rank + 1], k[rank // 2], v[rank // 2]]
        assert_same(ours, {"qkv": torch.cat(heads), "norm": torch.ones(5)})


def test_the_hub_cache_fills_gpt2_on_the_meta_device(gpt2, device, recwarn):
    folder = os.path.dirname(transformers.utils.cached_file(MODEL, "model.safetensors"))
    model = on_meta(type(gpt2), gpt2.config)
    weights = load_checkpoint(folder, model, place=device)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(model.state_dict(), gpt2.state_dict())
    assert_same(weights, gpt2.state_dict())
    assert not [str(one.message) for one in recwarn if "no use" in str(one.message)]


def test_the_base_models_prefix_may_be_on_either_side(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11)
    model = transformers.GPT2LMHeadModel(config)
    for source in (model, model.transformer):
        save_checkpoint(tmp_path, source)
        for expected in (model, model.transformer):
            filled = on_meta(type(expected), config)
            load_checkpoint(tmp_path, filled)
            assert_same(filled.state_dict(), expected.state_dict())


def test_llama_is_filled_once_its_computed_buffers_exist(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    source = transformers.LlamaForCausalLM(config)
    source.save_pretrained(tmp_path)
    with pytest.raises(swapline.Error, match="inv_freq' is in no checkpoint"):
        load_checkpoint(tmp_path, on_meta(type(source), config))
    with accelerate.init_empty_weights():
        model = type(source)(config)
    model.tie_weights()
    load_checkpoint(tmp_path, model)
    tokens = torch.randint(11, (1, 5))
    assert torch.equal(model(tokens).logits, source(tokens).logits)


def test_transformers_loads_our_shards(gpt2, tmp_path):
    save_checkpoint(tmp_path, {"stale": torch.ones(1)})
    save_checkpoint(tmp_path, gpt2, shard_size="30MB", dtype=torch.bfloat16)
    gpt2.config.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 2 * gpt2.num_parameters()
    assert len(set(index["weight_map"].values())) > 2
    model, report = type(gpt2).from_pretrained(
        tmp_path, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values())
    assert_same(model.state_dict(), {n: t.bfloat16() for n, t in gpt2.state_dict().items()})


@pytest.mark.parametrize("kept", ["embedding.weight", "head.weight"])
def test_either_name_of_a_tied_weight_alone_loads_both(file, kept):
    state = Tied().state_dict()
    dropped = ({"embedding.weight", "head.weight"} - {kept}).pop()
    theirs.save_file({name: one for name, one in state.items() if name != dropped}, file)
    model = on_meta(Tied)
    model.norm.bias.requires_grad = False
    load_checkpoint(file, model)
    assert model.head.weight is model.embedding.weight
    assert [one.requires_grad for one in model.parameters()] == [True, True, False, True]
    assert_same(model.state_dict(), state)


def test_ties_pass_to_and_from_save_model(file):
    model, other = Tied(), Tied()
    theirs.save_model(model, file)
    loaded = load_checkpoint(file)
    assert loaded["head.weight"] is loaded["embedding.weight"]
    assert_same(loaded, model.state_dict())
    save_checkpoint(file, loaded)
    assert len(theirs.load_file(file)) == len(loaded) - 1
    theirs.load_model(other, file)
    assert_same(other.state_dict(), model.state_dict())


def test_a_tie_that_is_stored_twice_must_have_one_value(file):
    state = {name: one.clone() for name, one in Tied().state_dict().items()}
    theirs.save_file(state, file)
    assert_same(load_checkpoint(file, on_meta(Tied)), state)
    state["head.weight"][3, 1] += 1
    theirs.save_file(state, file)
    with pytest.raises(swapline.Error, match=r"ties .*head.weight.* differ"):
        load_checkpoint(file, on_meta(Tied))


def test_a_model_keeps_its_types_and_any_memory_that_it_has(file, device):
    source = Tied()
    save_checkpoint(file, source)
    model = Tied().to(device, torch.bfloat16)
    model.embedding.weight.data = model.embedding.weight.data.T.contiguous().T
    model.norm.to("meta")
    address = model.head.bias.data_ptr()
    load_checkpoint(file, model)
    assert model.head.bias.data_ptr() == address
    assert_same(model.state_dict(), source.bfloat16().state_dict())
    model = on_meta(Tied)
    load_checkpoint(file, model, dtype=torch.bfloat16)
    assert_same(model.state_dict(), source.state_dict())


def test_all_that_does_not_fit_is_named_before_the_model_changes(file):
    state = Tied().state_dict()
    del state["norm.bias"]
    wrong = {"head.bias": torch.zeros(2, 5), "norm.running_var": torch.zeros(4, dtype=torch.int8)}
    save_checkpoint(file, state | wrong)
    model = Tied()
    before = {name: one.clone() for name, one in model.state_dict().items()}
    model.register_buffer("frequencies", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(swapline.Error) as caught:
        load_checkpoint(file, model)
    assert caught.value.code == "layout_mismatch"
    for words in ("'norm.bias' is missing", "'frequencies' is in no", "[2, 5]", "torch.int8"):
        assert words in str(caught.value)
    assert_same(model.state_dict(), before)


def test_tensors_that_the_model_lacks_draw_a_warning(file):
    save_checkpoint(file, Tied().state_dict() | {"head.weight_scale": torch.ones(1)})
    with pytest.warns(UserWarning, match="no use for 'head.weight_scale'") as caught:
        load_checkpoint(file, on_meta(Tied))
    assert caught[0].filename == __file__


def test_a_missing_shard_is_named_before_the_model_changes(tmp_path):
    save_checkpoint(tmp_path, Tied(), shard_size=100)
    shard = sorted(tmp_path.glob("*.safetensors"))[-1]
    shard.unlink()
    model = on_meta(Tied)
    with pytest.raises(swapline.Error, match=shard.name) as caught:
        load_checkpoint(tmp_path, model)
    assert (caught.value.code, caught.value.file) == ("missing_file", str(shard))
    assert all(one.is_meta for one in model.state_dict().values())


def test_a_meta_tensor_is_refused_as_a_source(tmp_path):
    with pytest.raises(swapline.InvalidArgumentError, match=r"'embedding.weight'.* meta device"):
        save_checkpoint(tmp_path / "out", on_meta(Tied))
    assert not list(tmp_path.iterdir())


def test_views_of_one_storage_are_saved_with_their_own_values(file):
    base = torch.randn(4, 4)
    views = {"a": base, "t": base.T, "row": base[0], "x": torch.empty(0), "y": torch.empty(0)}
    save_checkpoint(file, views)
    assert_same(theirs.load_file(file), views)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"splits": {"*.wieght": "rows"}}, "no tensor matches .*wieght"),
        ({"splits": {"*": "diagonal"}}, "diagonal"),
        ({"splits": {"*.bias": "columns"}}, "bias.* no dimension 1"),
        ({"rank": 2, "world_size": 2}, "no rank 2 of 2"),
        ({"place": "disk"}, "disk"),
        ({"dtype": torch.int8}, "int8"),
        ({"memory": "64M"}, "64M"),
    ],
)
def test_bad_options_are_refused(file, options, words):
    save_checkpoint(file, Tied())
    with pytest.raises(swapline.InvalidArgumentError, match=words):
        load_checkpoint(file, **options)


def test_a_store_gets_converted_shares_under_every_name(file, tmp_path):
    model = Tied(6)
    save_checkpoint(file, model)
    options = {"rank": 1, "world_size": 2, "dtype": torch.float16}
    with swapline.Store(tmp_path / "store") as store:
        shapes = load_checkpoint(file, place=store, **options)
        stored = {name: torch.empty_like(one, device="cpu") for name, one in shapes.items()}
        store.get_many(stored).wait()
    assert_same(stored, load_checkpoint(file, **options))
    assert torch.equal(stored["head.weight"], model.head.weight.flatten()[30:].half())


def test_a_shard_far_past_the_budget_takes_no_more_memory_and_no_gpu(gpt2, tmp_path, environment):
    save_checkpoint(tmp_path / "one.safetensors", gpt2)
    script = """
import torch
from swapline import Store, load_checkpoint

def mebibytes(field):
    return next(int(x.split()[1]) for x in open("/proc/self/status") if field in x) / 1024

torch.empty(1, device="meta")
before = mebibytes("VmRSS")
with Store("store", "8MiB", durable=False) as store:
    load_checkpoint("one.safetensors", place=store, memory="8MiB")
streamed = mebibytes("VmHWM") - before
weights = load_checkpoint("one.safetensors", memory="8MiB")
size = sum(one.nbytes for one in set(weights.values())) / 2**20
print(size, streamed, mebibytes("VmHWM") - before - size, int(torch.cuda.is_initialized()))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    size, streamed, beyond_the_weights, used_gpu = map(float, output.split())
    assert size > 300
    assert streamed < 32
    assert beyond_the_weights < 32
    assert not used_gpu
