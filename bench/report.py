"""Puts tables between their markers in docs/performance.md, and draws its charts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"


def publish(name: str, tables: str) -> None:
    page = DOCS / "performance.md"
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    text, found = re.subn(
        f"{re.escape(start)}.*{re.escape(end)}",
        lambda _: f"{start}{tables.strip()}\n{end}",
        page.read_text(),
        flags=re.DOTALL,
    )
    if not found:
        raise LookupError(f"{page} has no marker {start.strip()}")
    page.write_text(text)


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / f"{name}.png", dpi=90)


def draw_bars(name: str, panels: Mapping[str, Mapping[str, float]], unit: str) -> None:
    figure, row = plt.subplots(1, len(panels), figsize=(11, 3), layout="constrained", sharey=True)
    for axes, (title, bars) in zip(row, panels.items(), strict=True):
        colours = ["tab:blue" if "Swapline" in label else "tab:gray" for label in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.2f")
        axes.set(title=title, xlabel=unit, xlim=(0, 1.18 * max(bars.values())))
    row[0].invert_yaxis()
    save(figure, name)


def draw_curves(
    name: str, panels: Mapping[str, Mapping[str, Sequence[Mapping[int, float]]]]
) -> None:
    """Each label has several runs, which map steps to losses."""
    figure, row = plt.subplots(1, len(panels), figsize=(11, 3.6), layout="constrained")
    for axes, (title, labels) in zip(row, panels.items(), strict=True):
        for (label, runs), style in zip(labels.items(), ("C0-", "C1--"), strict=True):
            for run in runs:
                axes.plot(
                    list(run),
                    list(run.values()),
                    style,
                    linewidth=1,
                    label=label if run is runs[0] else None,
                )
        axes.set(title=title, xlabel="step", ylabel="held-out loss")
        axes.legend()
    save(figure, name)
