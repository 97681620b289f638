import json
import shutil

import pytest

from infinirt_core.cli import main
from tests.support import ROOT, run_python


def test_info_lists_plugins_devices_and_reasons(capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    plugins = {plugin["name"]: plugin for plugin in report["plugins"]}
    assert plugins["cpu"]["status"] == "ready"
    assert all(plugin["reason"] for plugin in plugins.values())
    (cpu,) = (device for device in report["devices"] if device["type"] == "cpu")
    assert cpu["capabilities"]["graph"]["level"] == "native"
    assert main(["info"]) == 0
    assert "cpu:0" in capsys.readouterr().out


def test_demo_checks_its_result(device, capsys):
    assert main(["demo", "--device", device.type]) == 0
    assert "the result is right" in capsys.readouterr().out


def test_an_unknown_device_is_one_line(capsys):
    assert main(["demo", "--device", "tpu"]) == 1
    assert capsys.readouterr().err.startswith("infinirt: unknown device type 'tpu'")


def test_check_passes_our_own_backends(device):
    done = run_python("-m", "infinirt_core", "check", device.type)
    assert done.returncode == 0, done.stdout
    assert "test_one_launch_runs PASSED" in done.stdout and "[100%]" in done.stdout


def test_a_new_plugin_installs_and_passes_the_kit(tmp_path):
    folder, site = tmp_path / "my plugïn", tmp_path / "site"
    assert main(["new-plugin", " Acme-2 ", str(folder)]) == 0
    pip = "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, folder
    assert run_python(*pip).returncode == 0
    for command in (
        ("infinirt_core", "check", "acme_2"),
        ("pytest", "-v", "-c", "/dev/null", "--rootdir", folder, folder / "test_conformance.py"),
    ):
        done = run_python("-m", *command, path=[site])
        assert done.returncode == 0, done.stdout
        assert "test_forked_streams_join PASSED" in done.stdout


@pytest.mark.parametrize("name", ["cpu", "9lives", "a b", 'x"', ""])
def test_new_plugin_refuses_a_bad_name(name, tmp_path, capsys):
    assert main(["new-plugin", name, str(tmp_path / "new")]) == 1
    assert "cannot name a backend" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_new_plugin_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "pyproject.toml").write_text("mine")
    assert main(["new-plugin", "acme", str(tmp_path)]) == 1
    assert "not empty" in capsys.readouterr().err
    assert (tmp_path / "pyproject.toml").read_text() == "mine"


def test_source_that_is_not_built_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "infinirt_core", tmp_path / "infinirt_core", ignore=shutil.ignore_patterns("*.so"))
    done = run_python("-c", "import infinirt_core")
    assert "is not built for this Python" in done.stderr
