import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from models import assert_same, make_model, train
from products import ProductsInFloat

import swapline

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It remembers one device for the whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def batches(text):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    return torch.tensor(tokenizer(text.read_text()[:8000]).input_ids[: 20 * 32]).view(20, 1, 32)


def losses_of(model, batches, step, mode=nullcontext):
    losses = []
    for batch in batches:
        model.zero_grad()
        with mode():
            loss = model(batch, labels=batch).loss
            loss.backward()
        step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("dtype", "steps", "tolerance"), [(torch.float32, 20, 1e-4), (torch.bfloat16, 6, 0.05)]
)
def test_distilgpt2_follows_torchs_losses(
    dtype, steps, tolerance, batches, tmp_path, record_property
):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    with swapline.optim.AdamW(
        model.named_parameters(), lr=5e-5, path=tmp_path, memory="64MiB"
    ) as ours:
        losses = losses_of(model, batches[:steps], ours.step, ProductsInFloat)

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    masters = [one.detach().float() for one in model.parameters()]
    theirs = torch.optim.AdamW(masters, lr=5e-5, fused=True)

    @torch.no_grad()
    def step_masters():
        for master, one in zip(masters, model.parameters(), strict=True):
            master.grad = one.grad.float()
        theirs.step()
        for master, one in zip(masters, model.parameters(), strict=True):
            one.copy_(master)

    expected = losses_of(model, batches[:steps], step_masters, ProductsInFloat)
    record_property("gap", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert losses == pytest.approx(expected, abs=tolerance)


def test_the_trainer_saves_and_resumes(tmp_path, device):
    tokens = torch.randint(100, (64, 16))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]

    def run(seed, output, resume_from=None):
        torch.manual_seed(seed)
        config = transformers.GPT2Config(vocab_size=100, n_embd=96, n_layer=2, n_head=2)
        model = transformers.GPT2LMHeadModel(config).to(device)
        arguments = transformers.TrainingArguments(
            tmp_path / output,
            max_steps=6,
            save_steps=3,
            warmup_steps=2,
            report_to=[],
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        optimizer = swapline.optim.AdamW(model.named_parameters(), path=tmp_path, memory="4MiB")
        trainer = transformers.Trainer(
            model, arguments, train_dataset=dataset, optimizers=(optimizer, None)
        )
        trainer.train(resume_from)
        assert optimizer.steps_done == 6
        return model

    assert_same(run(0, "whole"), run(1, "resumed", str(tmp_path / "whole/checkpoint-3")))


def test_accelerate_saves_and_resumes(tmp_path, device):
    def prepare(seed):
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        model = make_model(seed, device, torch.bfloat16)
        optimizer = swapline.optim.AdamW(model.parameters(), path=tmp_path, memory="4MiB")
        return accelerator, *accelerator.prepare(model, optimizer)

    accelerator, model, optimizer = prepare(0)
    train(model, optimizer, range(3))
    accelerator.save_state(tmp_path / "saved", safe_serialization=False)
    train(model, optimizer, range(3, 6))
    accelerator, resumed, optimizer = prepare(1)
    accelerator.load_state(tmp_path / "saved")
    train(resumed, optimizer, range(3, 6))
    assert_same(resumed, model)


@pytest.mark.usefixtures("batches")
def test_the_example_resumes_where_it_stopped(root, text, tmp_path, environment):
    command = [sys.executable, root / "examples/finetune_gpt2.py", "--model", MODEL, "--text", text]
    command += ["--dir", tmp_path, "--length", "16", "--batch", "1", "--steps", "3", "--every", "1"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as first:
        lines = [first.stdout.readline() for _ in range(3)]
        first.kill()
    again = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert lines[2].startswith("step 3")
    losses = [line.split()[:4] for line in again]
    assert losses == [line.split()[:4] for line in lines][3 - len(losses) :]
    assert len(losses) < 3
    (tmp_path / "swapline.data").unlink()


@pytest.mark.parametrize("in_backward", [False, True])
def test_overlap_changes_nothing_that_gpt2_learns_says_or_saves(tmp_path, in_backward, device):
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=5000)
    results = []
    for overlaps in (False, True):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).to(device)
        model.activation_checkpointing_enable()
        batch = torch.randint(5000, (2, 16), device=device)
        optimizer = swapline.optim.AdamW(model.named_parameters(), path=tmp_path, memory="4MiB")
        if overlaps:
            optimizer.overlap(model, in_backward=in_backward)
        losses_of(model, [batch] * 2, optimizer.step)
        with torch.inference_mode():
            said = model.eval().generate(batch, max_new_tokens=3, pad_token_id=0)
        losses_of(model.train(), [batch] * 2, optimizer.step)
        assert optimizer.stats()["overlapped"] == (28 if overlaps else 0)
        model.save_pretrained(tmp_path / str(overlaps))
        results.append(
            (said.tolist(), (tmp_path / str(overlaps) / "model.safetensors").read_bytes())
        )
    assert results[0] == results[1]
