"""Time obo-framework, and print the figures as Markdown.

The suite `peers` compares one round with TorchOpt, JAXopt and hand-written PyTorch and JAX.
The suite `tracking` races `auto` against their best settings, on an ill-conditioned stream.
The suite `breadth` times every registered part, eager and compiled. For example:

    python tests/benchmarks/run.py peers --scale 0.7
    python tests/benchmarks/run.py peers/ridge breadth/windows 'breadth/*/cg/large'

A missed target is printed in bold. The exit status is 1 only if a case fails or disagrees.
"""

import argparse
import fnmatch
import math
import shlex
import sys
import tempfile
from pathlib import Path

import peers
import tables
import tracking
from player import CLOCKS


def positive(kind):
    def positive_number(text):
        if not 0 < kind(text) < math.inf:
            raise ValueError
        return kind(text)

    return positive_number


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count = parser.add_argument, positive(int)
    add("cases", nargs="*", help="names from --list, their leading parts, or globs (default: all)")
    add("--list", action="store_true", help="print the names of the chosen cases, and stop")
    add("--scale", type=positive(float), default=1.0, help="multiply the sizes of the workloads")
    add("--clock", choices=CLOCKS, default="wall", help="on a busy machine: cpu, with --threads 1")
    add("--threads", type=count, help="per process (default: 1 for breadth, else all cores)")
    add("--cache", type=Path, help="keep compiled code here (default: start with none)")
    add = parser.add_argument_group("peers").add_argument
    add(
        "--contenders",
        nargs="+",
        choices=peers.CONTENDERS,
        help="whom to time beside pytorch (default: all, but on cnn not jaxopt, which is slow)",
    )
    add = parser.add_argument_group("breadth").add_argument
    add("--jobs", type=count, help="trials at a time (default: as many as the cores allow)")
    add("--windows", type=count, nargs="+", default=[10, 100], help="sizes to set against 1")
    add("--patience", type=count, default=90, help="seconds that a case may take to start")
    add(
        "--eager",
        dest="modes",
        action="store_const",
        const=("eager",),
        default=("eager", "compiled"),
        help="leave out the compiled runs",
    )
    return parser


def matches(name, pattern):
    return fnmatch.fnmatchcase(f"{name}/", f"{pattern.rstrip('/')}/*")


def main():
    import breadth  # Not at the top: every contender's process imports this file.

    parser = make_parser()
    settings = parser.parse_args()
    suites = {peers: peers.RACES, tracking: tracking.STREAMS, breadth: breadth.listing(settings)}
    patterns = settings.cases or ["*"]
    for pattern in patterns:
        if not any(matches(name, pattern) for names in suites.values() for name in names):
            parser.error(f"no case matches {pattern!r}; --list prints them all")
    chosen = {
        suite: [name for name in names if any(matches(name, pattern) for pattern in patterns)]
        for suite, names in suites.items()
    }
    if settings.list:
        print(*(name for names in chosen.values() for name in names), sep="\n")
        return
    settings.cold, failures = settings.cache is None, []
    print(
        f"`{shlex.join(['python', 'tests/benchmarks/run.py', *sys.argv[1:]])}`\n\n"
        f"{tables.machine()} Scale {settings.scale:g}, {settings.clock} time, "
        f"{'an empty' if settings.cold else 'a kept'} compiler cache.\n"
    )
    with tempfile.TemporaryDirectory(prefix="obo-bench-") as empty:
        settings.cache = Path(settings.cache or empty).resolve()
        for suite, names in chosen.items():
            if names:
                print(f"## {suite.__name__.title()}\n", flush=True)
                failures += suite.run(names, settings)
    if failures:
        print("## Failures\n", *(f"- {failure}" for failure in failures), sep="\n")
        sys.exit(1)


if __name__ == "__main__":
    main()
