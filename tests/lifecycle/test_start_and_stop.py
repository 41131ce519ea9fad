import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.lifecycle.faults import StartGate, inject
from tests.servers import ROOT, Server, is_gone

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounts and other users need root")

# A server that waited out one of these limits would outlast every wait of the tests.
PATIENT = ["--shutdown-timeout", 600, "--step-timeout", 600, "--startup-timeout", 600]


def test_a_busy_port_names_its_holder_before_anything_heavy_is_imported():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with Server("-tp", 8, port=port, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
            assert server.wait() == 75
            assert f"Port {port} on 127.0.0.1 is in use by pid {os.getpid()} (" in server.log
            assert not re.search(
                r"\| +(torch|aiohttp|numpy|transformers)$", server.log, re.MULTILINE
            )


def test_servers_start_together_and_a_loading_one_holds_its_port(tiny, tmp_path):
    gate = StartGate(tmp_path)
    with ExitStack() as stack:
        with gate.closed():
            servers = [
                stack.enter_context(Server(tiny.folder, "-tp", 2, env=gate.env, fresh=True))
                for _ in range(2)
            ]
            with Server(tiny.folder, port=servers[0].port) as second:
                assert second.wait() == 75
                assert f"pid {servers[0].pid} " in second.log
            assert "Ready" not in servers[0].log
        assert servers[0].ready().tokens("a") == servers[1].ready().tokens("a")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_lets_streams_finish(tiny, tmp_path, send):
    held = f"""
        from aioinfer.runner.model_runner import ModelRunner
        @before(ModelRunner, "forward")
        def _(*_):
            time.sleep(0.05)
            while os.path.exists("{tmp_path}/hold"):
                time.sleep(0.01)
    """
    with Server(tiny.folder, "-tp", 2, *PATIENT, env=inject(tmp_path, held)) as server:
        usage = {"stream_options": {"include_usage": True}}
        stream = server.ready().stream(prompt="a", max_tokens=30, ignore_eos=True, **usage)
        next(stream)
        (tmp_path / "hold").touch()
        worker = server.worker(1)
        send(server.pid, signal.SIGTERM)
        server.await_log("Draining")
        assert server.call("/health")[1]["status"] == "draining"
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 503
        (tmp_path / "hold").unlink()
        assert list(stream)[-1]["usage"]["completion_tokens"] == 30
        assert server.wait() == 0
        assert is_gone(worker) and "ERROR" not in server.log


def test_a_second_signal_stops_at_once(tiny):
    with Server(tiny.folder, *PATIENT) as server:
        stream = server.ready().stream(prompt="a", max_tokens=30_000, ignore_eos=True)
        next(stream)
        server.process.terminate()
        server.await_log("Draining")
        time.sleep(0.2)
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 0
        assert "shutting down" in list(stream)[-1]["error"]["message"]


@pytest.mark.parametrize(
    "phase",
    [
        "importing torch",
        "reading the checkpoint",
        "probing collectives",
        "loading weights",
        "warming up",
    ],
)
def test_sigterm_in_each_phase_of_the_start(tiny, tmp_path, phase):
    stays = f"""
        from aioinfer.base.progress import Progress
        import threading
        @before(Progress, "enter")
        def _(progress, phase):
            if phase == {phase!r} and RANK == 0:
                say("reached")
                if threading.current_thread() is not threading.main_thread():
                    hang()
    """
    with Server(tiny.folder, "-tp", 2, *PATIENT, env=inject(tmp_path, stays)) as server:
        worker = server.worker(1)
        server.await_log("reached")
        os.killpg(server.pid, signal.SIGTERM)
        assert server.wait() == 0
        assert is_gone(worker)
        assert not re.search("ERROR|WARNING|Traceback|Ready", server.log)


def test_sigterm_as_soon_as_the_port_is_taken(tiny):
    with Server(tiny.folder, *PATIENT, fresh=True) as server:
        server.await_log("Listening")
        server.process.terminate()
        assert server.wait() == 0


def with_small_shm(size):
    script = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


@needs_root
def test_an_unknown_user_with_no_home_and_a_small_dev_shm(tiny):
    # It may read everything, since Python may be installed in root's home, and write nothing.
    user = "--reuid=54321 --regid=54321 --clear-groups --inh-caps=+dac_read_search"
    launcher = [*with_small_shm("64m"), "setpriv", *user.split(), "--ambient-caps=+dac_read_search"]
    launcher += ["env", "-u", "USER", "-u", "LOGNAME", "-u", "USERNAME", "HOME=/"]
    with Server(tiny.folder, "-tp", 2, launcher=launcher) as server:
        assert len(server.ready().tokens("a", max_tokens=2)[0]) == 2
        assert server.worker(1).uids().real == 54321
        assert "WARNING" not in server.log


@needs_root
def test_a_full_dev_shm_is_an_error_now_and_not_a_sigbus_later(tiny):
    with Server(tiny.folder, launcher=with_small_shm("64k")) as server:
        assert server.wait() == 78
        assert "/dev/shm has no room" in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 2 --kv-cache-memory-bytes 64K --max-model-len 4096", "or use --max-model-len 128"),
        ("--max-model-len 1M", "more than the 32768 positions"),
        ("--device cuda", "--device cpu"),
    ],
)
def test_what_cannot_work_gets_one_message(tiny, flags, message):
    with Server(tiny.folder, *flags.split()) as server:
        assert server.wait() == 78
        [error] = [line for line in server.log.splitlines() if "ERROR" in line]
        assert message in error


def test_the_upper_layers_import_no_torch():
    code = """if True:
        import importlib, pkgutil, sys
        for name in "cli http engine text actors checkpoint machine".split():
            package = importlib.import_module(f"aioinfer.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"aioinfer.{name}."):
                if module.name != "aioinfer.machine.device":  # which wraps torch's devices
                    importlib.import_module(module.name)
        assert "aioinfer.app.assembly" in sys.modules
        assert not {"torch", "transformers", "triton"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
