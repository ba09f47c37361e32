"""The commands and their options.

Nothing here imports PyTorch until a command runs, so that ``--help`` answers at once.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from typer import Argument, Option

lazy import obo_framework as obo
lazy from obo_lab import display
lazy from obo_lab.cli import commands

app = typer.Typer(
    help="Online bilevel optimization: run tasks, compare algorithms, reproduce the paper.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Plain assignments, because Typer does not look through a `type` statement.
TaskName = Annotated[str | None, Argument(metavar="TASK", help="A task that 'obo list' shows.")]
Algorithms = Annotated[
    list[str] | None,
    Option("--algorithm", "-a", metavar="NAME", help="Repeat it, or separate names by commas."),
]
Configs = Annotated[
    list[Path] | None, Option("--config", metavar="FILE.toml", help="Options as TOML. Repeatable.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="OPTION=VALUE", help="An option of the algorithm or the task."),
]
Preset = Annotated[str | None, Option(metavar="NAME", help="'paper' for the published settings.")]
Data = Annotated[
    str | None, Option(metavar="NAME", help="digits, mnist, fashion-mnist, cifar10 or FILE.npz.")
]
DataDir = Annotated[
    str | None, Option(metavar="DIR", help="Where the data set's files are, or are to go.")
]
Rounds = Annotated[int | None, Option(metavar="N", help="The number of rounds.")]
Seed = Annotated[int | None, Option(metavar="N", help="The (first) seed; 0 unless given.")]
Seeds = Annotated[
    str | None, Option(metavar="N", help="How many seeds, or a list of them such as 0,5,7.")
]
Compile = Annotated[bool | None, Option("--compile/--no-compile", help="Compile the round.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 and so on.")]
Regret = Annotated[bool | None, Option("--regret/--no-regret", help="Measure the regret.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The output folder; by default a new one in runs/.")
]
Timeout = Annotated[
    float, Option(min=1, max=1e7, metavar="SECONDS", help="How long a rank waits for the others.")
]
NoPlugins = Annotated[bool, Option("--no-plugins", help="Load no third-party plugin.")]

#: Ranks that share a run meet in every round. Those that share a comparison meet between runs.
ROUND_TIMEOUT, RUN_TIMEOUT = 600, 86_400


@contextlib.contextmanager
def _commands(no_plugins: bool = False) -> Iterator[ModuleType]:
    """Load what does the work, and show its errors and warnings without a traceback."""

    def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        display.say(f"Warning: {message}", stderr=True)

    if no_plugins:
        os.environ[obo.registry.DISABLE_VARIABLE] = "1"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield commands
    except BrokenPipeError:
        raise
    except (obo.Error, OSError) as error:
        display.say(f"Error: {error}", stderr=True)
        raise typer.Exit(1) from None


@app.callback()
def common(no_plugins: NoPlugins = False) -> None:
    if no_plugins:
        with _commands(no_plugins):
            pass


@app.command("list")
def list_(no_plugins: NoPlugins = False) -> None:
    """Show every algorithm, part and task with its provider, and the plugins that failed."""
    with _commands(no_plugins) as commands:
        commands.list_plugins()


@app.command()
def run(
    task: TaskName = None,
    algorithm: Annotated[
        str | None, Option("--algorithm", "-a", metavar="NAME", help="By default the task's own.")
    ] = None,
    assignments: Assignments = None,
    configs: Configs = None,
    preset: Preset = None,
    data: Data = None,
    data_dir: DataDir = None,
    rounds: Rounds = None,
    seed: Seed = None,
    compile: Compile = None,
    device: Device = None,
    regret: Regret = None,
    resume: Resume = False,
    out: Out = None,
    timeout: Timeout = ROUND_TIMEOUT,
    no_plugins: NoPlugins = False,
) -> None:
    """Run one algorithm on a task."""
    given = dict(locals())
    with _commands(no_plugins) as commands:
        commands.run(commands.Invocation.of(given))


@app.command()
def compare(
    task: TaskName = None,
    algorithms: Algorithms = None,
    assignments: Assignments = None,
    configs: Configs = None,
    preset: Preset = None,
    data: Data = None,
    data_dir: DataDir = None,
    rounds: Rounds = None,
    seeds: Seeds = None,
    seed: Seed = None,
    compile: Compile = None,
    device: Device = None,
    regret: Regret = None,
    resume: Resume = False,
    out: Out = None,
    timeout: Timeout = RUN_TIMEOUT,
    no_plugins: NoPlugins = False,
) -> None:
    """Run several algorithms over several seeds, on identical streams: a table and plots."""
    given = dict(locals())
    with _commands(no_plugins) as commands:
        commands.compare(commands.Invocation.of(given))


@app.command()
def reproduce(
    name: Annotated[str, Argument(help="table3, figure1 to figure5, or lower-bounds.")],
    quick: Annotated[bool, Option("--quick", help="A small size, with no download.")] = False,
    algorithms: Algorithms = None,
    assignments: Assignments = None,
    configs: Configs = None,
    preset: Preset = None,
    data: Data = None,
    data_dir: DataDir = None,
    rounds: Rounds = None,
    seeds: Seeds = None,
    seed: Seed = None,
    compile: Compile = None,
    device: Device = None,
    resume: Resume = False,
    out: Out = None,
    timeout: Timeout = RUN_TIMEOUT,
    no_plugins: NoPlugins = False,
) -> None:
    """Reproduce a result of the paper, with any algorithms of yours beside its own."""
    given = dict(locals())
    with _commands(no_plugins) as commands:
        commands.reproduce(name, commands.Invocation.of(given), quick=quick)


@app.command("new-plugin")
def new_plugin(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a third-party plugin package that is ready to install and test."""
    with _commands() as commands:
        commands.new_plugin(directory)
