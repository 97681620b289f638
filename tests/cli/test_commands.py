import json

from infinirt_core.cli import main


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
