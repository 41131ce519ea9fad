import runpy
import sys

import pytest

COMMANDS = """adapters agents chaos cpu disk embeddings fairness host images latency limits load
    many_models neighbours offline peers ranks soak speculation speech structured updates"""


@pytest.mark.parametrize("name", COMMANDS.split())
def test_a_command_is_found_without_its_subject(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"bench.{name}", run_name="__main__")
    assert f"usage: python -m bench.{name} " in capsys.readouterr().out
