import sysconfig

import pytest
from triton.runtime.build import compile_module_from_src

from aioinfer.errors import ConfigError
from aioinfer.machine.toolchain import require_compiler

EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


def test_passes_where_triton_can_build():
    require_compiler()
    assert compile_module_from_src(EXTENSION, "probe").__name__ == "probe"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("PATH", "/absent", "build-essential"), ("CC", "gcc -O2", "without arguments")],
)
def test_fails_where_triton_finds_no_compiler(monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=words):
        require_compiler()
    with pytest.raises((RuntimeError, OSError)):
        compile_module_from_src(EXTENSION, "probe")


def test_missing_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    with pytest.raises(ConfigError, match=r"Python\.h is missing.*apt install python3\.\d+-dev"):
        require_compiler()
