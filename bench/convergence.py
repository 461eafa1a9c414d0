#!/usr/bin/env python3
"""Compares the held-out loss of compact state with that of exact state, over three seeds.

The text is the topics of Python's own manual, of which every tenth paragraph is held out.
"""

import argparse
import io
import json
import subprocess
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import report
import torch
import transformers
from harness import make_parser, print_table
from products import ProductsInFloat

import swapline

State = Literal["exact", "compact"]
STATES: tuple[State, ...] = ("exact", "compact")
SEEDS = (1, 2, 3)
PRETRAINED = "distilbert/distilgpt2"
WINDOW = 128


def split_text() -> tuple[str, str]:
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = paragraphs[::10]
    del paragraphs[::10]
    return "\n\n".join(paragraphs), "\n\n".join(held_out)


def train_lm(args: argparse.Namespace, folder: Path, state: State, seed: int) -> dict[int, float]:
    for name, text in zip(("text", "held-out"), split_text(), strict=True):
        (folder / name).write_text(text)
    command = [args.swapline.with_name("train_lm"), "--json", "--params=2M", "--steps=2000"]
    command += [f"--text={folder}/text", f"--held-out={folder}/held-out", f"--dir={folder}"]
    command += [f"--state={state}", f"--seed={seed}"]
    lines = map(
        json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    )
    return {line["step"]: line["held_out_loss"] for line in lines if "held_out_loss" in line}


def fine_tune(args: argparse.Namespace, folder: Path, state: State, seed: int) -> dict[int, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    text, held_out = (
        torch.tensor(tokenizer(part, verbose=False).input_ids).unfold(0, WINDOW, WINDOW)
        for part in split_text()
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
    torch.manual_seed(seed)
    losses = {}
    with swapline.optim.AdamW(
        model.named_parameters(),
        lr=1e-4,
        path=folder,
        memory="1GiB",
        max_grad_norm=1.0,
        state=state,
    ) as optimizer:
        for step in range(1, args.fine_tune_steps + 1):
            batch = text[torch.randint(len(text), (2,))]
            with ProductsInFloat():
                model.train()(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % (args.fine_tune_steps // 5) == 0:
                with torch.no_grad(), ProductsInFloat():
                    batches = held_out[::4].split(4)
                    losses[step] = sum(
                        model.eval()(one, labels=one).loss.item() for one in batches
                    ) / len(batches)
    return losses


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--fine-tune-steps", type=int, default=100)
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        curves = {
            title: {
                str(state): [run(args, Path(folder), state, seed) for seed in SEEDS]
                for state in STATES
            }
            for title, run in (("train_lm, 2M", train_lm), ("distilgpt2, bf16", fine_tune))
        }
    rows = []
    for title, runs in curves.items():
        exact, compact = ([run[max(run)] for run in runs[state]] for state in STATES)
        gaps = [f"{ours / theirs - 1:+.2%}" for ours, theirs in zip(compact, exact, strict=True)]
        finals = (", ".join(f"{loss:.4f}" for loss in losses) for losses in (exact, compact))
        rows.append([title, str(max(runs["exact"][0])), *finals, ", ".join(gaps)])
    with redirect_stdout(io.StringIO()) as table:
        print_table(["", "Steps", "Exact", "Compact", "Difference"], rows)
    print(table.getvalue())
    if args.publish:
        report.publish("convergence", table.getvalue())
        report.draw_curves("convergence", curves)


if __name__ == "__main__":
    main()
