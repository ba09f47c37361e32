"""The configuration of a comparison: which algorithms meet, and what they share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

import obo_framework as obo
from obo_lab.configuration import (
    SECTIONS,
    merged,
    options_of_algorithm,
    routed,
    standardized,
    task_name_in,
)
from obo_lab.experiment import SETTINGS, Experiment, build_task, experiment, inside, is_composition
from obo_lab.tables import Table, differences, layered

#: The algorithms of the paper's Tables 1 and 2, the one claimed to be best first.
STANDARD = ("aobo", "fsobo", "sobow", "obbo", "sogd")
WINDOWED = ("wobo", "wobo-sl", "sobow", "obbo", "oagd")


@attrs.frozen
class Lineup:
    """Several algorithms, and the layers of configuration that they all share."""

    #: The table of each algorithm, by label.
    algorithms: dict[str, Table]
    shared: list[Table]

    @classmethod
    def of(cls, names: Iterable[str], files: Mapping[str, Table], later: Iterable[Table]) -> Lineup:
        """Each name, and each file with an algorithm, is a contender. The rest is shared."""
        contenders = [(name, {"name": name}) for name in names]
        shared: dict[str, Table] = {}
        for path, document in files.items():
            layer = standardized(document)
            label, table = layer.pop("label", Path(path).stem), layer.get("algorithm", {})
            if "name" in table or is_composition(table):
                contenders.append((str(label), layer.pop("algorithm")))
            for other, earlier in shared.items():
                for key, a, b in differences(earlier, layer):
                    if a is not None and b is not None:
                        raise obo.OptionError(
                            f"All algorithms must meet the same conditions, but {key} is {a!r} "
                            f"in {other} and {b!r} in {path}."
                        )
            shared[path] = layer
        if len(algorithms := dict(contenders)) < len(contenders):
            raise obo.OptionError(
                f"Each algorithm needs a label of its own; they are {[c[0] for c in contenders]}. "
                'In a file, set one with label = "...".'
            )
        return cls(algorithms, [*shared.values(), *map(standardized, later)])

    def experiments(self) -> list[Experiment]:
        """An option goes to every algorithm that takes it or, as LABEL.OPTION, to one."""
        takes = {label: options_of_algorithm(table) for label, table in self.algorithms.items()}
        with inside("task"):
            known = {"task": obo.options_of("task", task_name_in(self.shared))}
        known["algorithm"] = sorted({option for names in takes.values() for option in names})
        labels = {obo.option_key(label) for label in self.algorithms} - {*SECTIONS, *SETTINGS}
        config = merged(
            routed({key: value for key, value in layer.items() if key not in labels}, known)
            for layer in self.shared
        )
        common, own = config.pop("algorithm", {}), merged(self.shared)
        for option in common.keys() - set(known["algorithm"]):
            raise obo.OptionError(f"algorithm: {obo.unknown('option', option, known['algorithm'])}")
        task = build_task(config.pop("task"), config.get("preset", "default"))
        built = []
        for label, table in self.algorithms.items():
            table = layered(table, {k: v for k, v in common.items() if k in takes[label]})
            if not isinstance(particular := own.get(obo.option_key(label), {}), Mapping):
                raise obo.OptionError(f"Write {label}.OPTION=VALUE; received {particular!r}.")
            config["label"] = label
            with inside(label):
                built.append(experiment(task, layered(table, particular), **config))
        return built
