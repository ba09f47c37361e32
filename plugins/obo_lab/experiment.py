"""A task, an algorithm and the settings of a run, with every default filled in."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

import obo_framework as obo
from obo_framework import options, registry
from obo_lab.task import Options, Task

REGRET_OPTIONS = ("outer_lr", "window", "decay", "every", "max_steps", "linear_steps")
_UNNAMED = "custom"
_EVALUATIONS, _CHECKPOINTS, _LONGEST_GAP = 30, 10, 500


def _device(name: str, value: Any) -> str:
    try:
        torch.zeros(1, device=str(value)).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise obo.OptionError(
            f"device must be one that PyTorch can use here, such as 'cpu' or 'cuda'; received "
            f"{obo.describe(value)}. ({reason})"
        ) from None
    return str(value)


@attrs.frozen(kw_only=True)
class Experiment:
    """Everything that decides the result of a run. `experiment` builds one."""

    task: Task
    algorithm: obo.Algorithm
    #: The name and options that gave the algorithm, if it has a name.
    recipe: Options | None = None
    preset: str = "default"
    label: str = attrs.field(default=_UNNAMED, converter=str)
    #: The options of the regret meter, or None to run without one.
    regret: Options | None = None
    seed: int = options.number(options.SEED, 0)
    compile: bool = options.switch(False)
    device: str = options.checked(_device, "cpu")
    baseline: bool = options.switch(True)
    evaluate_every: int = options.number(options.FIXED_COUNT, 1)
    checkpoint_every: int = options.number(options.FIXED_COUNT, _LONGEST_GAP)

    def to_dict(self) -> dict[str, Any]:
        """The resolved configuration. What TOML cannot hold is described in words."""
        try:
            algorithm = self.recipe or self.algorithm.to_dict()
        except obo.OptionError:
            algorithm = {"description": self.algorithm}
        task = {"name": self.task.name, **attrs.asdict(self.task, recurse=False)}
        table = {name: getattr(self, name) for name in SETTINGS}
        # A default label would stick to another algorithm that is run from this configuration.
        if self.label == algorithm.get("name", _UNNAMED):
            del table["label"]
        return _plain(table | {"task": task, "algorithm": algorithm, "regret": self.regret})  # type: ignore[no-any-return]


#: The settings of a run that are neither the task's, the algorithm's nor the meter's.
SETTINGS = tuple(
    name
    for name in attrs.fields_dict(Experiment)
    if name not in ("task", "algorithm", "recipe", "regret")
)


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    for name, schedule in obo.schedules.BY_NAME.items():
        if type(value) is schedule:
            return {"schedule": name, **attrs.asdict(value)}  # type: ignore[arg-type]
    # The repr of a function has its address, which would differ when the run is resumed.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def experiment(
    task: Task | str | Options,
    algorithm: obo.Algorithm | str | Options | None = None,
    *,
    preset: str = "default",
    regret: bool | Options = False,
    **settings: Any,
) -> Experiment:
    """Fill in the defaults of a task and an algorithm.

    Args:
        task: A `Task`, used as it is; or a name, or a table of a name and options, which also
            gets the preset's options.
        algorithm: An `obo.Algorithm` or a table of its slots, used as it is; or a name, or a
            table of a name and options, which gets the task's defaults for the rest.
        preset: ``"default"``, ``"paper"``, or another of the task's.
        regret: Whether to measure regret, or the options of `obo.Regret`.
        **settings: The other fields of `Experiment`, such as ``seed`` and ``compile``.
    """
    built = task if isinstance(task, Task) else build_task(task, preset)
    preset = preset_name(built, preset)
    recipe = None
    if not isinstance(algorithm, obo.Algorithm):
        table = {"name": algorithm} if isinstance(algorithm, str) else dict(algorithm or {})
        recipe = None if is_composition(table) else _recipe(built, preset, table)
        with inside("algorithm"):
            algorithm = obo.Algorithm.from_dict(recipe or table)
    for name in settings.keys() - set(SETTINGS):
        raise obo.OptionError(obo.unknown("setting", name, SETTINGS))
    defaults: dict[str, Any] = {
        "label": recipe["name"] if recipe else _UNNAMED,
        "evaluate_every": -(-built.rounds // _EVALUATIONS),
        "checkpoint_every": min(-(-built.rounds // _CHECKPOINTS), _LONGEST_GAP),
    }
    return Experiment(
        task=built,
        algorithm=algorithm,
        recipe=recipe,
        preset=preset,
        regret=_meter_options(regret, built, preset, algorithm),
        **defaults | settings,
    )


@contextlib.contextmanager
def inside(path: str) -> Iterator[None]:
    """Say in which table of the configuration an option was refused."""
    try:
        yield
    except obo.OptionError as error:
        raise obo.OptionError(f"{path}: {error}") from None


def is_composition(table: Options) -> bool:
    """Whether a table gives an algorithm's slots, rather than a named algorithm's options."""
    keys = set(map(obo.option_key, table))
    return "estimator" in keys and "name" not in keys


def preset_name(task: Task, preset: Any) -> str:
    if (name := obo.option_key(str(preset))) not in task.presets:
        raise obo.OptionError(obo.unknown(f"preset of {task.name}", preset, task.presets))
    return name


def build_task(table: str | Options, preset: str = "default") -> Task:
    """A registered task, with a preset's options under those given."""
    given = {"name": table} if isinstance(table, str) else dict(table)
    given = {obo.option_key(key): value for key, value in given.items()}
    name: Any = given.pop("name", None)
    with inside("task"):
        task = obo.part("task", name, **given)
        if not isinstance(task, Task):
            raise obo.OptionError(f"{name!r} gave {obo.describe(task)}, not a Task.")
        presets = task.presets[preset_name(task, preset)].task
        return obo.part("task", name, **{**presets, **given}) if presets else task


def _recipe(task: Task, preset: str, table: Options) -> dict[str, Any]:
    given = {obo.option_key(key): value for key, value in table.items()}
    installed = registry.installed()
    entry = installed.find("algorithm", given.pop("name", task.presets[preset].algorithm))
    name = installed.shortest_name(entry)
    accepted = set(obo.options_of("algorithm", name))
    defaults = task.defaults(preset, entry.name)
    for slot in given.keys() & {"inner", "linear", "outer"}:
        if not _suits_default_step(given[slot], slot, defaults.get(slot, "gd")):
            accepted.discard(f"{slot}_lr")
    return {"name": name, **{k: v for k, v in defaults.items() if k in accepted}, **given}


def _suits_default_step(part: Any, slot: str, default: Any) -> bool:
    """Not if the part has a step size of its own, or is Adam, say, in the place of descent."""
    table = {"name": part} if isinstance(part, str) else part
    if not isinstance(table, Mapping) or "lr" in table:
        return False
    return slot == "linear" or obo.option_key(str(table.get("name"))) == default


def _unused(x: Any, y: Any, batch: Any) -> None:
    """Stands for a loss that is never called."""


def _meter_options(
    regret: Any, task: Task, preset: str, algorithm: obo.Algorithm
) -> Options | None:
    if not isinstance(regret, Mapping):
        if not options.check_choice("regret", regret, (True, False)):
            return None
        regret = {}
    given = {obo.option_key(key): value for key, value in regret.items()}
    for name in given.keys() - set(REGRET_OPTIONS):
        raise obo.OptionError(f"regret: {obo.unknown('option', name, REGRET_OPTIONS)}")
    # The preset's step size comes first, so that compared algorithms share one definition.
    shared = task.presets[preset].shared
    step = shared.get("outer_lr") or getattr(algorithm.outer, "lr", None) or 1.0
    chosen = {"outer_lr": step, **task.regret_defaults(preset), **given}
    with inside("regret"):  # Building a meter checks them before any work.
        obo.Regret(obo.Problem(upper=_unused, lower=_unused), **chosen)
    return chosen
