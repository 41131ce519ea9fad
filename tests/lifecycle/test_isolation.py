"""What surrounds a server may be broken, and it serves on."""

import fcntl
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack

import pytest

from tests.servers import ROOT, Server, wait_for


def test_a_log_that_nobody_reads_holds_up_nothing(tiny):
    read, write = os.pipe()
    fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, 4096)
    flags = ["--port", "0", "--enable-log-requests", "--max-log-len", "100k"]
    command = [sys.executable, "-m", "aioinfer", tiny.folder, *flags]
    server = subprocess.Popen(command, stderr=write, cwd=ROOT)
    os.close(write)

    def flood():
        for _ in range(200):
            body = b'{"prompt": "%b"}' % (b"a" * 10_000)
            urllib.request.urlopen(f"{url}/tokenize", body, timeout=30).close()

    with open(read) as log:  # noqa: PTH123
        try:
            url = next(filter(None, (re.search(r"Ready at (\S+)", line) for line in log)))[1]
            flood()
            dropped = next(filter(None, (re.search(r"(\d+) lines were drop", x) for x in log)))
            assert 50 < int(dropped[1]) < 200
            flood()
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()
            server.wait()


@pytest.mark.parametrize("inherited", [signal.SIG_DFL, signal.SIG_IGN], ids=["default", "nohup"])
def test_sighup_drains_unless_it_was_ignored(tiny, inherited):
    def inherit():
        signal.signal(signal.SIGHUP, inherited)

    with Server(tiny.folder, "-pp", 2, preexec_fn=inherit) as server:
        stream = server.ready().stream(prompt="a", max_tokens=300, ignore_eos=True)
        next(stream)
        os.killpg(server.pid, signal.SIGHUP)
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
        if inherited == signal.SIG_IGN:
            assert server.call("/health")[0] == 200
        else:
            assert server.wait() == 0


def test_running_out_of_descriptors_is_one_warning(tiny):
    with Server(tiny.folder) as server:
        server.ready().tokens("a", max_tokens=1)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (64, 64))
        with ExitStack() as idlers:
            for _ in range(80):
                idlers.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            server.await_log("All 64 file descriptors are in use.*LimitNOFILE")
        wait_for(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) < 50)  # noqa: PTH208
        assert server.tokens("a", max_tokens=1)
        assert server.log.count("file descriptors") == 1


def test_compiled_kernels_that_were_cut_short_are_built_again(tmp_path):
    program = "from aioinfer.kernels.selection import load_native; load_native()"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "AIOINFER_CFLAGS": "-O0"}
    subprocess.run([sys.executable, "-c", program], env=env, cwd=ROOT, check=True)
    [library] = (tmp_path / "aioinfer").iterdir()
    size = library.stat().st_size
    os.truncate(library, size // 2)
    subprocess.run([sys.executable, "-c", program], env=env, cwd=ROOT, check=True)
    assert library.stat().st_size == size


def test_megabytes_are_refused_after_a_bounded_part_is_tokenized(tiny):
    with Server(tiny.folder) as server:
        status, reply = server.ready().call("/tokenize", {"prompt": "a b " * 3_700_000})
        assert status == 400 and "524,288 tokens" in reply["error"]["message"]
        for side, kept in ("left", [256, *[98] * 4]), ("right", [256, *[97] * 4]):
            cut = {"truncate_prompt_tokens": 5, "truncation_side": side, "max_tokens": 1}
            reply = server.complete("a" * 7_000_000 + "b" * 7_000_000, **cut)
            assert reply["choices"][0]["prompt_token_ids"] == kept


def test_the_id_of_a_stored_response_is_not_logged(tiny):
    with Server(tiny.folder) as server:
        id = server.ready().call("/v1/responses", {"input": "a", "max_output_tokens": 1})[1]["id"]
        assert server.call(f"/v1/responses/{id}")[0] == 200
        server.await_log("GET /v1/responses/")
        assert id.removeprefix("resp_")[:16] not in server.log
