#!/usr/bin/env python3
"""Fine-tunes GPT-2 on a text file with its optimizer state on disk. Run it again to resume."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import swapline

WARMUP_STEPS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--dir", type=Path, required=True, help="where the state goes")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--steps", type=int, default=100, help="the total to reach")
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--output", type=Path, help="where to save the finished model")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --length")
    windows = tokens.unfold(0, args.length, 1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # With AVX2 alone, torch takes minutes over each backward pass in bf16.
    is_bf16_slow = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    dtype = torch.float32 if is_bf16_slow else torch.bfloat16
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model.to(device).train()

    # With resume=True, this also restores the weights if the directory holds a checkpoint.
    with swapline.optim.AdamW(
        model.named_parameters(),
        lr=5e-5,
        path=args.dir,
        memory=args.memory,
        max_grad_norm=1.0,
        resume=True,
    ) as optimizer:
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARMUP_STEPS)
        if optimizer.extra:
            scheduler.load_state_dict(optimizer.extra["scheduler"])

        for step in range(scheduler.last_epoch + 1, args.steps + 1):
            torch.manual_seed(step)  # So that a resumed run draws the same batches and dropout.
            batch = windows[torch.randint(len(windows), (args.batch,))].to(device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            written = optimizer.stats()["bytes_written"] / 1e9
            print(f"step {step}  loss {loss.item():.6f}  written {written:.1f} GB", flush=True)
            if step % args.every == 0 or step == args.steps:
                optimizer.checkpoint(extra={"scheduler": scheduler.state_dict()})

    if args.output:
        model.save_pretrained(args.output)  # type: ignore[operator]
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
