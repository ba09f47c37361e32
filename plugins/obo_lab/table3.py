"""The paper's Table 3: regret on the synthetic task, as its two kinds of variation grow."""

import itertools
from typing import NamedTuple

from obo_lab import display, files
from obo_lab.lineup import Lineup
from obo_lab.reproduction import Request
from obo_lab.tasks.synthetic import Synthetic

ALGORITHMS = ("aobo", "sobow", "obbo")


class Column(NamedTuple):
    """B, n, and the regret that the paper prints for each of `ALGORITHMS`."""

    block: int
    period: int
    published: tuple[float, float, float]


#: Patterns (a) and (b) share the column B = 10, n = 50.
COLUMNS = (
    Column(500, 1, (300.011, 954.342, 400.173)),
    Column(250, 2, (500.018, 1154.342, 600.170)),
    Column(100, 5, (1100.030, 1754.336, 1200.165)),
    Column(50, 10, (2100.015, 2754.323, 2200.156)),
    Column(10, 50, (10100.005, 11064.305, 10200.104)),
    Column(10, 25, (10100.005, 11688.409, 10400.103)),
    Column(10, 10, (10100.005, 13560.512, 11000.098)),
    Column(10, 5, (10100.005, 16591.754, 12000.090)),
    Column(10, 1, (10100.005, 99717.328, 20000.039)),
)
_HEADER = ("B", "n", "V_T", "H_2,T", "algorithm", "regret", "paper", "relative difference")


def variation(task: Synthetic) -> tuple[int, float]:
    """V_T, the number of changes of block, and H_2,T, the sum of the squared moves of y*."""
    blocks = range(1, task.block_of(task.rounds - 1) + 1)
    moves = [b - a for a, b in itertools.pairwise(map(task.target, blocks))]
    return len(moves), sum(move**2 for move in moves)


def table3(request: Request) -> None:
    """Measure every entry, or with ``quick`` those of the first column, beside the paper's."""
    tables = [{"name": name} for name in ALGORITHMS] + [dict(t) for t in request.algorithms]
    contenders = {table.pop("label", None) or table["name"]: table for table in tables}
    options = [{"algorithm": dict(request.options)}]
    as_published = not (request.task or request.options or request.regret)
    rows = []
    for block, period, published in COLUMNS[:1] if request.quick else COLUMNS:
        task = {"name": Synthetic.name, **request.task, "block": block, "period": period}
        layer = {"task": task, "regret": request.regret, "preset": "paper", **request.settings}
        experiments = Lineup(contenders, [layer, *options]).experiments()
        runs = request.compare(experiments, [0], f"runs/B{block}-n{period}").runs
        papers = dict(zip(ALGORITHMS, published, strict=True)) if as_published else {}
        assert isinstance(experiments[0].task, Synthetic)
        for label, (result, *_) in runs.items():
            regret, paper = result.summary.get("regret"), papers.get(label)
            difference = regret / paper - 1 if regret and paper else None
            setting = (block, period, *variation(experiments[0].task))
            rows.append((*setting, label, result.error or regret, paper, difference))
    if request.ranks.leads:
        files.write_csv(request.out / "table3.csv", _HEADER, rows)
        shown = [
            (*row[:5], *map(_cell, row[5:], (".3f", ".3f", "+.1e"), strict=True)) for row in rows
        ]
        display.show_table("Table 3: regret on the synthetic task", _HEADER, shown)


def _cell(value: object, form: str) -> object:
    return format(value, form) if isinstance(value, float) else value or "-"
