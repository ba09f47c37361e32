"""A figure's experiments: the published settings, under a quick size, under the user's options."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import obo_framework as obo
from obo_lab.comparison import Comparison
from obo_lab.experiment import Experiment, experiment, is_composition
from obo_lab.reproduction import Request
from obo_lab.task import Options


@attrs.frozen(kw_only=True)
class Size:
    """What differs between the full and the quick form of a figure.

    Args:
        task: Options of the task.
        seeds: How many seeds.
        regret: Options of the regret meter.
        options: Options for each algorithm that takes them.
    """

    task: Options
    seeds: int
    regret: Options = attrs.field(factory=dict)
    options: Options = attrs.field(factory=dict)


@attrs.frozen
class Study:
    """Builds and runs the experiments of one figure on one task."""

    request: Request
    task: str
    full: Size
    quick: Size
    preset: str = "paper"

    @property
    def size(self) -> Size:
        return self.quick if self.request.quick else self.full

    def experiments(
        self,
        algorithms: Sequence[str | Options],
        *,
        task: Options | None = None,
        window: Options | None = None,
        metered: bool = True,
    ) -> list[Experiment]:
        """One for each algorithm. A ``window`` applies to the meter and to all that take one."""
        request, size, window = self.request, self.size, window or {}
        settings: dict[str, Any] = {"preset": self.preset, **request.settings}
        built = [
            experiment(
                {"name": self.task, **size.task, **(task or {}), **request.task},
                _with_options(algorithm, {**size.options, **window, **request.options}),
                regret={**size.regret, **window, **request.regret} if metered else False,
                **settings | {k: v for k, v in _table(algorithm).items() if k == "label"},
            )
            for algorithm in algorithms
        ]
        # One task object, so that the data is read once.
        return _told_apart([attrs.evolve(each, task=built[0].task) for each in built])

    def run(self, experiments: Sequence[Experiment], name: str = "runs") -> Comparison:
        return self.request.compare(experiments, range(self.size.seeds), name)

    def lineup(self, published: Sequence[str]) -> list[str | Options]:
        """These algorithms and the user's. An option that none of them takes is refused."""
        algorithms: list[str | Options] = [*published, *self.request.algorithms]
        accepted = {option for algorithm in algorithms for option in _accepted(algorithm)}
        for option in self.request.options:
            if obo.option_key(option) not in accepted:
                raise obo.OptionError(obo.unknown("option of these algorithms", option, accepted))
        return algorithms


def _table(algorithm: str | Options) -> Options:
    return algorithm if isinstance(algorithm, Mapping) else {"name": algorithm}


def _accepted(algorithm: str | Options) -> list[str]:
    table = _table(algorithm)
    return [] if is_composition(table) else obo.options_of("algorithm", table["name"])


def _with_options(algorithm: str | Options, options: Options) -> Options:
    accepted = _accepted(algorithm)
    spelled = {obo.option_key(option): value for option, value in options.items()}
    own = {k: v for k, v in _table(algorithm).items() if k != "label"}
    return {k: v for k, v in spelled.items() if k in accepted} | own


def _told_apart(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Number a label that repeats, as when the user adds a variant of a figure's algorithm."""
    labels = [each.label for each in experiments]
    return [
        attrs.evolve(each, label=f"{each.label} ({earlier + 1})")
        if (earlier := labels[:at].count(each.label))
        else each
        for at, each in enumerate(experiments)
    ]
