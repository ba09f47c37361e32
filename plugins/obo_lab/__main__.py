"""The ``obo`` command."""

import importlib.util
import io
import sys

lazy from obo_lab.cli.app import app

_LAB_LIBRARIES = ("typer", "rich", "matplotlib", "numpy", "sklearn", "pooch", "filelock")


def main() -> None:
    if missing := [name for name in _LAB_LIBRARIES if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"The obo command needs the lab extra, and {', '.join(missing)} cannot be found. "
            'Install it with: pip install "obo-framework[lab]"'
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal or pipe has Greek letters.
    app(prog_name="obo")


if __name__ == "__main__":
    main()
