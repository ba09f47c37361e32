"""Find plugins by entry point, keep the broken ones apart, and look up names."""

import collections
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any

import attrs
import pluggy

from obo_framework import hookspecs
from obo_framework.errors import OptionError, describe, unknown
from obo_framework.signatures import option_key

BUILT_IN = "obo-framework"
DISABLE_VARIABLE = "OBO_DISABLE_PLUGINS"

#: The kinds of thing that can be registered.
KINDS = tuple(hookspecs.HOOKS)

#: Everything that the kernel asks for by name.
DEFAULTS = frozendict(accurate="exact", optimizer="auto")

#: Keeps a thread from seeing a registry, or a plugin, that another is halfway through loading.
_LOCK = threading.RLock()


@attrs.frozen
class Entry:
    """One registered factory."""

    kind: str
    name: str
    provider: str
    factory: Callable[..., Any]

    @property
    def qualified_name(self) -> str:
        return f"{self.provider}:{self.name}"


@attrs.frozen
class Failure:
    """A plugin, or one hook of it, that could not be used."""

    provider: str
    plugin: str
    error: str


class Registry:
    """The factories that a set of plugins provides."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint] = ()) -> None:
        self.failures: list[Failure] = []
        self._plugins: list[tuple[str, str, pluggy.PluginManager]] = []
        self._entries: dict[str, list[Entry]] = {}
        self._waiting = list(entry_points)

    def load(self) -> None:
        """Import the plugins that are still waiting.

        A plugin may use the registry while it is being imported. Its hooks do not exist yet, so
        it waits for a later call.
        """
        with _LOCK:
            while point := next((p for p in self._waiting if not _is_being_imported(p)), None):
                try:
                    self.register(point.load(), provider=_provider(point), name=point.value)
                except (Exception, SystemExit) as error:
                    self._fail(_provider(point), point.value, error)
                self._waiting.remove(point)  # Only now, so that an interrupt loses nothing.

    def register(self, plugin: object, *, provider: str, name: str = "") -> None:
        """Add a module or an object with hook implementations, without packaging it."""
        # With a manager each, no plugin can wrap, shadow or break another's hooks.
        manager = pluggy.PluginManager(hookspecs.GROUP)
        manager.add_hookspecs(hookspecs)
        manager.register(plugin)
        hooks = {
            caller.name
            for caller in manager.get_hookcallers(plugin) or []
            if caller.has_spec() or not all(each.optionalhook for each in caller.get_hookimpls())
        }
        for hook in sorted(hooks - set(hookspecs.HOOKS.values())):
            raise OptionError(unknown("hook", hook, hookspecs.HOOKS.values()))
        for hook in sorted(set(hookspecs.HOOKS.values()) - hooks):
            if hasattr(plugin, hook):
                raise OptionError(f"{hook} is not marked with @obo.hookimpl.")
        if not manager.get_hookcallers(plugin):
            raise OptionError("The plugin has no function marked with @obo.hookimpl.")
        self._plugins.append((provider, name or provider, manager))
        self._entries.clear()

    def entries(self, kind: str) -> list[Entry]:
        """Everything of one kind. Its hooks are called when it is first asked for."""
        if kind not in hookspecs.HOOKS:
            raise OptionError(unknown("kind", kind, hookspecs.HOOKS))
        with _LOCK:
            self.load()
            if kind not in self._entries:
                self._collect(kind)
            return self._entries[kind]

    def _collect(self, kind: str) -> None:
        # Stored as it grows, so that a hook which looks a name up sees the plugins before it.
        found = self._entries[kind] = []
        for provider, plugin, manager in self._plugins:
            try:
                factories = _call_hook(manager, hookspecs.HOOKS[kind])
                _refuse_repeats(factories, [e.name for e in found if e.provider == provider])
            except (Exception, SystemExit) as error:
                self._fail(provider, plugin, error)
            except KeyboardInterrupt:
                del self._entries[kind]
                raise
            else:
                found += [Entry(kind, name, provider, f) for name, f in factories.items()]
        self._entries[kind] = found

    def find(self, kind: str, name: str) -> Entry:
        """Look up ``name`` or ``provider:name``. A built-in keeps its bare name."""
        what = kind.replace("_", " ")
        if not isinstance(name, str):
            raise OptionError(f"The {what} must be given by name; received {describe(name)}.")
        matches = self._matches(kind, name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(repr(entry.qualified_name) for entry in matches)
            raise OptionError(f"Several plugins provide the {what} {name!r}: write {choices}.")
        message = unknown(what, name, map(self.shortest_name, self.entries(kind)))
        for failure in self.failures:
            message += (
                f"\nThe plugin {failure.plugin} of {failure.provider} failed: {failure.error}"
            )
        if _plugins_are_off():
            message += f"\n{DISABLE_VARIABLE} is set, so outside plugins are off."
        raise OptionError(message)

    def shortest_name(self, entry: Entry) -> str:
        """The bare name if that finds this entry, and otherwise the qualified one."""
        alone = self._matches(entry.kind, entry.name) == [entry]
        return entry.name if alone else entry.qualified_name

    def _matches(self, kind: str, name: str) -> list[Entry]:
        matches = [
            entry
            for entry in self.entries(kind)
            if option_key(name) in (option_key(entry.name), option_key(entry.qualified_name))
        ]
        return [entry for entry in matches if entry.provider == BUILT_IN] or matches

    def _fail(self, provider: str, plugin: str, error: BaseException) -> None:
        failure = Failure(provider, plugin, f"{type(error).__name__}: {error}")
        if failure not in self.failures:
            self.failures.append(failure)


def _provider(point: metadata.EntryPoint) -> str:
    return _package_name(point.dist.name if point.dist else point.name)


def _package_name(name: str) -> str:
    return option_key(name).replace("_", "-")


def _is_being_imported(point: metadata.EntryPoint) -> bool:
    names = itertools.accumulate(point.value.partition(":")[0].strip().split("."), "{}.{}".format)
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in names]
    return any(getattr(spec, "_initializing", False) for spec in specs)  # As importlib asks it.


def _refuse_repeats(names: Iterable[str], earlier: list[str]) -> None:
    """Not even a qualified name could tell apart two entries of one provider."""
    counts = collections.Counter(map(option_key, [*earlier, *names]))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise OptionError(f"The package registers {repeated[0]!r} twice.")


def _call_hook(manager: pluggy.PluginManager, hook: str) -> hookspecs.Factories:
    caller = getattr(manager.hook, hook)
    if not caller.get_hookimpls():
        return {}
    tables = [_checked(table, hook) for table in caller() or [None]]
    _refuse_repeats([name for table in tables for name in table], [])
    return {name: factory for table in tables for name, factory in table.items()}


def _checked(factories: Any, hook: str) -> hookspecs.Factories:
    if not isinstance(factories, Mapping) or not all(
        isinstance(name, str) and name and ":" not in name and callable(factory)
        for name, factory in factories.items()
    ):
        raise OptionError(
            f"{hook} must return a mapping from names (without ':') to classes or functions; "
            f"it returned {describe(factories)}."
        )
    return factories


def installed() -> Registry:
    """The registry of the installed plugins. ``OBO_DISABLE_PLUGINS=1`` leaves only built-ins."""
    with _LOCK:
        registry = _discover(built_in_only=_plugins_are_off())
        registry.load()
    return registry


def _plugins_are_off() -> bool:
    switch = os.environ.get(DISABLE_VARIABLE, "").strip().lower()
    return switch not in ("", "0", "false", "no", "off")


@functools.cache
def _discover(*, built_in_only: bool) -> Registry:
    points: list[metadata.EntryPoint] = []
    broken, seen = [], set()
    # One at a time, because `metadata.entry_points` fails as a whole if one of them is malformed.
    for distribution in metadata.distributions():
        provider = ""
        try:
            if hookspecs.GROUP not in (distribution.read_text("entry_points.txt") or ""):
                continue
            provider = _package_name(distribution.name)
            if provider not in seen and (provider == BUILT_IN or not built_in_only):
                seen.add(provider)  # The first on the path hides the others, as its modules do.
                points += distribution.entry_points.select(group=hookspecs.GROUP)
        except Exception as error:
            broken.append((provider or f"a package in {distribution.locate_file('')}", error))
    # Built-ins come first, so that other plugins can use them while they load.
    registry = Registry(sorted(points, key=lambda p: (_provider(p) != BUILT_IN, p.value)))
    for provider, fault in broken:
        registry._fail(provider, "entry_points.txt", fault)
    return registry
