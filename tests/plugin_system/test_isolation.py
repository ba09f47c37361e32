"""One plugin can neither break another nor change anyone's numbers."""

import functools
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fake_distributions
import obo_framework as obo
import obo_plugins as parts
from obo_framework import registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv(registry.DISABLE_VARIABLE, raising=False)
    with fake_distributions.site(tmp_path):
        yield functools.partial(fake_distributions.install, tmp_path)


def hook(body, name="obo_stopping_rules", arguments="", mark="@obo.hookimpl"):
    return f"{mark}\ndef {name}({arguments}):\n  {body}"


def rule(name, count):
    return hook(f"return {{{name!r}: lambda: parts.Steps({count})}}")


BROKEN = {
    "missing import": ("import no_such_module", "No module named 'no_such_module'"),
    "syntax error": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "no hooks": ("", "no function marked"),
    "misspelt hook": (hook("return {}", "obo_stoping_rules"), "mean 'obo_stopping_rules'"),
    "unmarked hook": (hook("return {}", mark=""), "not marked with @obo.hookimpl"),
    "hook with arguments": (hook("return {}", arguments="config"), "config"),
    "hook raises": (hook("return 1 / 0"), "ZeroDivisionError"),
    "returns nothing": (hook("pass"), "it returned None"),
    "returns a list": (hook("return [parts.Steps]"), "must return a mapping"),
    "returns instances": (hook("return {'a': parts.Steps()}"), "classes or functions"),
    "colon in a name": (hook("return {'a:b': parts.Steps}"), "without ':'"),
    "one name twice": (hook("return {'a-b': parts.Steps, 'A_b': parts.Steps}"), "'a_b' twice"),
    "wraps the hook": (
        hook("yield; return []", mark="@obo.hookimpl(wrapper=True)"),
        "must return a mapping",
    ),
}


@pytest.mark.parametrize(("source", "error"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_named_and_the_others_work(install, source, error):
    install("a-sound", rule("before", 2))
    install("m-broken", source)
    install("z-sound", rule("after", 3))
    found = [obo.part("stopping_rule", name) for name in ("before", "steps", "after")]
    assert found == [parts.Steps(2), parts.Steps(1), parts.Steps(3)]
    (failure,) = registry.installed().failures
    assert (failure.provider, failure.plugin) == ("m-broken", "m_broken")
    assert error in failure.error
    with pytest.raises(obo.OptionError, match="m-broken failed") as caught:
        obo.part("stopping_rule", "mine")
    assert error in str(caught.value)


@pytest.mark.parametrize("target", ["no_such_module", "dangling:nothing", "not a module!"])
def test_an_entry_point_that_leads_nowhere_is_a_failure(install, target):
    install("dangling", "", target)
    assert obo.algorithm("aobo").inner == parts.GradientDescent()
    assert [failure.provider for failure in registry.installed().failures] == ["dangling"]


def test_a_broken_hook_leaves_the_plugins_other_hooks_working(install):
    install("half", rule("mine", 2) + "\n" + hook("return 1 / 0", "obo_windows"))
    assert obo.part("window", "objective") == parts.ObjectiveWindow()
    assert obo.part("stopping_rule", "mine") == parts.Steps(2)


def test_a_built_in_keeps_its_bare_name(install):
    install("a-usurper", rule("Steps", 7))
    assert obo.part("stopping_rule", "steps") == parts.Steps(1)
    assert obo.part("stopping_rule", "obo-framework:steps") == parts.Steps(1)
    assert obo.part("stopping_rule", "A_Usurper:steps") == parts.Steps(7)


def test_neither_of_two_outside_providers_wins(install):
    install("one", rule("mine", 1))
    install("two", rule("mine", 2))
    with pytest.raises(obo.OptionError, match="write 'one:mine' or 'two:mine'"):
        obo.part("stopping_rule", "mine")
    assert obo.part("stopping_rule", "two:mine") == parts.Steps(2)


def test_a_shadowed_part_is_written_with_its_provider(install):
    source = "class Mine(parts.Steps): pass\n" + hook("return {'steps': Mine}")
    install("shadowed", source)
    algorithm = obo.Algorithm(inner="gd", inner_stop="shadowed:steps", estimator="itd", outer="gd")
    assert algorithm.to_dict()["inner_stop"]["name"] == "shadowed:steps"
    assert obo.Algorithm.from_toml(algorithm.to_toml()) == algorithm


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_plugin_may_use_the_registry_while_it_loads(install, imported_first):
    body = "obo.part('stopping_rule', 'steps'); return {'mine': lambda: BASE.inner_stop}"
    install("eager", "BASE = obo.algorithm('aid', inner_steps=4)\n" + hook(body))
    if imported_first:
        importlib.import_module("eager")
    assert obo.part("stopping_rule", "mine") == parts.Steps(4)
    assert registry.installed().failures == []


def test_threads_wait_for_a_plugin_that_is_loading(install):
    install("slow", "import time; time.sleep(0.05)\n" + rule("mine", 2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: obo.part("stopping_rule", "mine"), range(4)))
    assert found == [parts.Steps(2)] * 4


def test_an_interrupted_import_is_tried_again(install, monkeypatch):
    source = "import os\nif os.environ.pop('INTERRUPT', ''): raise KeyboardInterrupt\n"
    install("interrupted", source + rule("mine", 2))
    monkeypatch.setenv("INTERRUPT", "yes")
    with pytest.raises(KeyboardInterrupt):
        obo.part("stopping_rule", "mine")
    assert obo.part("stopping_rule", "mine") == parts.Steps(2)


def test_the_switch_keeps_outside_plugins_from_being_imported(install, monkeypatch):
    install("outsider", rule("mine", 2))
    monkeypatch.setenv("OBO_DISABLE_PLUGINS", "1")
    assert obo.part("stopping_rule", "steps") == parts.Steps(1)
    with pytest.raises(obo.OptionError, match="OBO_DISABLE_PLUGINS is set"):
        obo.part("stopping_rule", "mine")
    assert "outsider" not in sys.modules
    monkeypatch.setenv("OBO_DISABLE_PLUGINS", "0")
    assert obo.part("stopping_rule", "mine") == parts.Steps(2)


def test_a_factory_that_gives_the_wrong_thing_is_refused(install):
    source = hook("return {'mine': dict}", "obo_algorithms")
    install(
        "wrong", source.replace("dict", "lambda: 'aobo'") + "\n" + hook("return {'s': lambda: 3}")
    )
    with pytest.raises(obo.OptionError, match=r"'mine' of wrong gave 'aobo' \(str\)"):
        obo.algorithm("mine")
    with pytest.raises(obo.OptionError, match=r"must be an obo\.StoppingRule"):
        obo.Algorithm(inner="gd", inner_stop="s", estimator="aid", outer="gd")


@pytest.mark.usefixtures("install")
def test_a_plugin_can_be_registered_without_packaging():
    class Plugin:
        @obo.hookimpl
        def obo_stopping_rules(self):
            return {"mine": parts.Steps}

    obo.algorithm("aobo")
    registry.installed().register(Plugin(), provider="notebook")
    assert obo.part("stopping_rule", "notebook:mine", count=3) == parts.Steps(3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("METADATA", None),
        ("METADATA", b"Version: 1"),
        ("entry_points.txt", b"[obo_framework]\nhalf"),
        ("entry_points.txt", b"\xff"),
    ],
)
def test_damaged_metadata_stops_nothing_else(install, tmp_path, name, content):
    install("sound", rule("mine", 2))
    install("damaged", rule("other", 3))
    path = tmp_path / "damaged-1.0.dist-info" / name
    path.unlink() if content is None else path.write_bytes(content)
    assert obo.part("stopping_rule", "mine") == parts.Steps(2)
    assert len(registry.installed().failures) == 1
