"""Write a plugin package that is ready to install."""

import re
import string
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import obo_framework as obo

#: Each file of the new package, and the template that it comes from.
_FILES = {
    "pyproject.toml": "pyproject.txt",
    "tox.ini": "tox.txt",
    "README.md": "readme.txt",
    "src/$module/__init__.py": "module.txt",
    "tests/test_$module.py": "tests.txt",
}
_TAKEN = ("framework", "plugins", "lab")


def write_plugin(directory: Path) -> list[Path]:
    """Write a package that is named after the directory, and return its files.

    No file is ever overwritten.
    """
    names = _names(directory.resolve().name) | {"framework": _framework_url()}
    templates = resources.files("obo_lab") / "template"
    files = {
        directory / string.Template(target).substitute(names): string.Template(
            (templates / source).read_text(encoding="utf-8")
        ).substitute(names)
        for target, source in _FILES.items()
    }
    try:
        if present := [str(path) for path in files if path.exists()]:
            raise obo.OptionError(
                f"The plugin would overwrite {', '.join(present)}. Give a new or empty directory."
            )
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise obo.OptionError(f"A plugin cannot be written to {directory}: {error}.") from None
    return list(files)


def _names(folder: str) -> dict[str, str]:
    """The prefix keeps the module from hiding another, such as ``json``, and makes it valid."""
    name = "-".join(re.findall("[a-z0-9]+", folder.lower())).removeprefix("obo-")
    if not name or not folder.isascii() or name in _TAKEN:
        raise obo.OptionError(
            "The directory names the package, so it needs ASCII letters or digits, as in "
            f"'obo-my-rule', and cannot be {', '.join(_TAKEN)}; received {folder!r}."
        )
    return {"name": name, "distribution": f"obo-{name}", "module": f"obo_{name}".replace("-", "_")}


def _framework_url() -> str:
    """Where this copy of the framework was installed from. A bare name could fetch a stranger's."""
    origin: Any = metadata.distribution(obo.registry.BUILT_IN).origin
    if origin is None:
        return "file:///path/to/obo-framework"
    vcs = getattr(origin, "vcs_info", None)
    return f"{vcs.vcs}+{origin.url}@{vcs.commit_id}" if vcs else str(origin.url)
