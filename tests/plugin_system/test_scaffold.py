"""The package that ``obo new-plugin`` writes."""

import configparser
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from hatchling.builders.wheel import WheelBuilder

import obo_framework as obo
from obo_lab.scaffold import write_plugin

RUN_TESTS = """
import sys, pytest, kit_tools
kit_tools.skip_code_generation(pytest.MonkeyPatch())
sys.exit(pytest.main(["-q"]))
"""


def test_it_builds_and_passes_its_tests_unedited(tmp_path, monkeypatch, pytestconfig):
    project, site = tmp_path / "My Rule", tmp_path / "site"
    write_plugin(project)
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests/support"), os.pathsep)
    monkeypatch.delenv("OBO_DISABLE_PLUGINS", raising=False)
    command = [sys.executable, "-c", RUN_TESTS]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "13 passed" in result.stdout


@pytest.mark.parametrize(
    ("folder", "distribution", "module"),
    [
        ("obo-my-rule", "obo-my-rule", "obo_my_rule"),
        ("OBO_Rule.v2", "obo-rule-v2", "obo_rule_v2"),
        ("json", "obo-json", "obo_json"),
        ("2 $steps", "obo-2-steps", "obo_2_steps"),
    ],
)
def test_the_folder_names_the_package(tmp_path, folder, distribution, module):
    files = write_plugin(tmp_path / "new" / folder)
    assert sorted(files) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    project = tomllib.loads(files[0].read_text(encoding="utf-8"))["project"]
    assert project["name"] == distribution
    assert list(project["entry-points"]["obo_framework"].values()) == [module]


@pytest.mark.parametrize("folder", ["---", "règle", "obo-framework", "plugins"])
def test_a_folder_that_cannot_name_a_package_is_refused(tmp_path, folder):
    with pytest.raises(obo.OptionError, match="names the package"):
        write_plugin(tmp_path / folder)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text("mine")
    with pytest.raises(obo.OptionError, match=r"would overwrite .*README\.md"):
        write_plugin(tmp_path)
    with pytest.raises(obo.OptionError, match="cannot be written"):
        write_plugin(readme)
    assert list(tmp_path.iterdir()) == [readme]
    assert readme.read_text() == "mine"


def test_its_matrix_installs_the_framework_from_where_this_one_came(tmp_path):
    write_plugin(tmp_path / "mine")
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(tmp_path / "mine/tox.ini")
    assert "torch{215,216}" in settings["tox"]["env_list"]
    assert metadata.distribution("obo-framework").origin.url in settings["testenv"]["deps"]
