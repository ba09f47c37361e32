"""The files that show what hyper-cleaning has learned."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from obo_lab import files, plots
from obo_lab.task import Row

_COLORS = {"right": "tab:blue", "wrong": "tab:red"}


def write_weights(
    directory: Path, logits: Tensor, indices: Tensor, labels: Sequence[Any], wrong: Tensor | None
) -> None:
    """``weights.csv``: each sample's place in the data, label and weight, in the data's order."""
    columns = {
        "index": indices.tolist(),
        "label": labels,
        "weight": logits.cpu().double().sigmoid().tolist(),
    }
    if wrong is not None:
        columns["corrupted"] = wrong.int().tolist()
    files.write_csv(directory / "weights.csv", list(columns), zip(*columns.values(), strict=True))


def plot_weights(
    directory: Path, logits: Tensor, rows: Sequence[Row], wrong: Tensor | None
) -> None:
    """``weights.png``: the final weights and, if the wrong labels are known, their course."""
    weights = logits.sigmoid().numpy()
    figure, axes = plots.panels(1 if wrong is None else 2)
    final = axes[-1]
    if wrong is None:
        final.hist(weights, bins=50)
    else:
        span = (float(weights.min()), float(weights.max()))
        for kind, chosen in (("right", ~wrong), ("wrong", wrong)):
            style: dict[str, Any] = {"color": _COLORS[kind], "label": f"{kind} labels"}
            axes[0].plot(*plots.series(rows, f"{kind}_label_weight"), **style)
            final.hist(weights[chosen.numpy()], bins=50, range=span, alpha=0.6, **style)
        axes[0].set(xlabel="round", ylabel="mean weight σ(w)")
        axes[0].legend(frameon=False)
    final.set(xlabel="final weight σ(w)", ylabel="samples")
    with files.writing(directory / "weights.png"):
        figure.savefig(directory / "weights.png")
