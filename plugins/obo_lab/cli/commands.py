"""What each command does."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

import obo_framework as obo
from obo_framework import registry
from obo_lab import configuration, display, files, folder
from obo_lab.cli.invocation import Invocation
from obo_lab.errors import FolderError
from obo_lab.lineup import STANDARD, Lineup
from obo_lab.ranks import Ranks, launched
from obo_lab.result import Result
from obo_lab.runner import Run
from obo_lab.tables import Table, read_toml
lazy from obo_lab import comparison
lazy from obo_lab.figures import FIGURES
lazy from obo_lab.reproduction import Request
lazy from obo_lab.scaffold import write_plugin
lazy from obo_lab.table3 import table3

DEFAULT_SEEDS = 3
_UNPRINTED = ("task", "algorithm", "seed", "time", "baseline", "regret_is_estimate")


def list_plugins() -> None:
    installed = registry.installed()
    rows = [
        [kind.replace("_", " "), installed.shortest_name(entry), entry.provider, _about(entry)]
        for kind in registry.KINDS
        for entry in installed.entries(kind)
    ]
    display.show_table("", ["kind", "name", "provider", "what it is"], rows)
    if failures := [[f.provider, f.plugin, f.error] for f in installed.failures]:
        display.show_table("Plugins that failed", ["provider", "plugin", "error"], failures)


def _about(entry: registry.Entry) -> str:
    return (entry.factory.__doc__ or "").strip().partition("\n")[0].replace("``", "")


def new_plugin(directory: Path) -> None:
    for path in write_plugin(directory):
        display.say(f"Wrote {path}")
    target = shlex.quote(f"{directory.resolve()}[test]")
    display.say(f"Install it with: pip install -e {target}")


def run(invocation: Invocation) -> None:
    with launched(invocation.timeout) as ranks:
        saved = ranks.by_leader(lambda: _saved_config(invocation))
        experiment = configuration.resolve([saved, *invocation.files.values(), *invocation.typed])
        job = Run(experiment, ranks, progress=True)
        stem, config = f"{experiment.task.name}-{experiment.label}", experiment.to_dict()
        out = ranks.by_leader(lambda: _out(invocation, stem, config))
        try:
            result = job.complete(out, resume=invocation.resume)
        except KeyboardInterrupt, obo.DistributedError, OSError:
            again = f"obo run --resume --out {shlex.quote(str(out))}"
            display.say(f"Stopped. To go on from the last checkpoint: {again}", stderr=True)
            raise
        if ranks.leads:
            _show(result)


def _saved_config(invocation: Invocation) -> Table:
    """The configuration of the run to resume, so that its options need not be typed again."""
    if not (invocation.resume and invocation.out and (invocation.out / folder.CONFIG).is_file()):
        return {}
    saved = read_toml(invocation.out / folder.CONFIG)
    if "command" in saved:
        raise FolderError(f"{invocation.out} holds the output of 'obo {saved['command']}'.")
    return saved


def _out(invocation: Invocation, stem: str, config: Mapping[str, Any]) -> Path:
    """The folder that was named; or the latest of this very run, to resume; or a new one."""
    if invocation.out:
        return invocation.out
    if invocation.resume:
        found = files.RUNS.glob(f"{files.safe_name(stem)}-*/{folder.CONFIG}")
        for path in sorted(found, key=lambda path: -path.stat().st_mtime_ns):
            if not folder.differing(path.parent, config):
                return path.parent
        display.say(f"{files.RUNS}/ has no run with these options, so one is started.", stderr=True)
    return files.fresh_folder(stem)


def _show(result: Result) -> None:
    summary, rows = result.summary, []
    baseline = summary.get("baseline", {})
    for name, value in summary.items():
        if name in _UNPRINTED or isinstance(value, list) or value in (None, {}):
            continue
        beside = ""
        if name in baseline:
            beside = f"{baseline['description']}: {_figure(name, baseline[name])}"
        elif name == "regret" and summary["regret_is_estimate"]:
            beside = "an estimate"
        rows.append([name.replace("_", " "), _figure(name, value), beside])
    display.show_table(f"{summary['algorithm']} on {summary['task']}", ["", "", ""], rows)
    display.say(f"Files: {result.directory}")


def _figure(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {item}" for key, item in value.items())
    return f"{value:.1%}" if name.endswith("accuracy") else display.number(value)


@contextlib.contextmanager
def _shared_folder(
    invocation: Invocation, stem: str, config: Mapping[str, Any]
) -> Iterator[tuple[Path, Ranks]]:
    """Join the ranks, and hold a folder for several runs."""
    with launched(invocation.timeout) as ranks, contextlib.ExitStack() as stack:
        out = ranks.by_leader(lambda: _out(invocation, stem, config))
        opened = folder.Folder(out).opened(config, resume=invocation.resume)
        ranks.by_leader(lambda: stack.enter_context(opened))
        try:
            yield out, ranks
        except OSError:
            again = f"repeat the command with --resume --out {shlex.quote(str(out))}"
            display.say(f"Stopped. To go on from the last checkpoints, {again}", stderr=True)
            raise
        if ranks.leads:
            display.say(f"Files: {out}")


def compare(invocation: Invocation) -> None:
    lineup = Lineup.of(invocation.algorithms, invocation.files, invocation.typed)
    experiments = Lineup(
        lineup.algorithms or {name: {"name": name} for name in STANDARD},
        [{"regret": {}}, *lineup.shared],
    ).experiments()
    task, seeds = experiments[0].task.name, invocation.seed_list(experiments[0].seed, DEFAULT_SEEDS)
    config = {"command": "compare", "seeds": seeds, "task": experiments[0].to_dict()["task"]}
    config["algorithms"] = {e.label: e.to_dict()["algorithm"] for e in experiments}
    with _shared_folder(invocation, f"compare-{task}", config) as (out, ranks):
        compared = comparison.compare(
            experiments, seeds, out / "runs", resume=invocation.resume, progress=True, ranks=ranks
        )
        if ranks.leads:
            compared.show(f"{task}: mean ± standard deviation over the seeds")
            compared.write(out, task)
    if all(result.error for results in compared.runs.values() for result in results):
        raise obo.Error("No run finished.")


def reproduce(typed_name: str, invocation: Invocation, *, quick: bool) -> None:
    reproductions = {"table3": table3, **FIGURES}
    spellings = {obo.option_key(name).replace("_", ""): name for name in reproductions}
    name = spellings.get(obo.option_key(typed_name).replace("_", "").replace(" ", ""))
    if name is None:
        raise obo.OptionError(obo.unknown("result", typed_name, reproductions))
    lineup = Lineup.of(invocation.algorithms, invocation.files, invocation.typed)
    config = configuration.merged(
        configuration.routed(layer, _any_option()) for layer in lineup.shared
    )
    first = config.pop("seed", None)
    first = None if first is None else obo.options.SEED.check("seed", first)
    listed = first is not None or invocation.seeds is not None
    request = Request(
        out=Path(),
        quick=quick,
        seeds=invocation.seed_list(first or 0, 1) if listed else None,
        algorithms=[{"label": label, **table} for label, table in lineup.algorithms.items()],
        options=config.pop("algorithm", {}),
        task=config.pop("task"),
        regret=config.pop("regret", None) or {},
        settings=config,
        resume=invocation.resume,
        progress=True,
    )
    marker = {"command": "reproduce", "name": name, "quick": quick}
    with _shared_folder(invocation, name, marker) as (out, ranks):
        reproductions[name](attrs.evolve(request, out=out, ranks=ranks))


def _any_option() -> dict[str, set[str]]:
    """The options of all algorithms, and those of the tasks that no algorithm has."""
    of = {
        kind: {
            option
            for entry in registry.installed().entries(kind)
            for option in obo.options_of(kind, entry.qualified_name)
        }
        for kind in ("algorithm", "task")
    }
    return of | {"task": of["task"] - of["algorithm"]}
