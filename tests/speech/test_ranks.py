"""A tiny Whisper on several ranks and replicas, and through a rank's failure."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.http.teams.conftest import ADMIN, TeamServer
from tests.multi_model.conftest import report, serve
from tests.multi_model.test_taking_turns import room_for_one
from tests.multimodal.files import audio_file
from tests.servers import Server, wait_for
from tests.speech.making import (
    FIRST_TIMESTAMP,
    FRENCH,
    NO_TIMESTAMPS,
    START,
    TRANSCRIBE,
    babble,
    make_whisper,
    post_form,
    shortfall,
)

pytestmark = [pytest.mark.slow, pytest.mark.offline]

CLIPS = [babble(1.9, seed) for seed in range(4)]
FLAGS = "--dtype", "float32", "--kv-cache-memory-bytes", 1 << 21


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return make_whisper(tmp_path_factory.mktemp("whisper"))


def assert_transcribes(server, whisper, meanwhile=lambda: None, headers=None):
    def transcribe(clip):
        fields = {"language": "fr", "include[]": "logprobs", "max_completion_tokens": 40}
        status, reply = post_form(server, audio_file(clip), headers=headers, **fields)
        assert status == 200, reply
        return json.loads(reply)["logprobs"]

    with ThreadPoolExecutor(len(CLIPS)) as clients:
        replies = clients.map(transcribe, CLIPS)
        meanwhile()
        for clip, logprobs in zip(CLIPS, replies, strict=True):
            header = [START, FRENCH, TRANSCRIBE, NO_TIMESTAMPS]
            tokens = [token_of(each["token"]) for each in logprobs]
            assert tokens and shortfall(whisper, clip, header + tokens, len(header)) < 1e-3


def token_of(text):
    return ord(text) if len(text) == 1 else FIRST_TIMESTAMP + round(50 * float(text.strip("<|>")))


@pytest.mark.parametrize("ranks", ["-pp 2", "-dp 2 --kv-offloading-size 0.01"])
def test_stages_and_replicas_and_a_keys_limit_on_tokens(whisper, ranks, tmp_path):
    """A clip's 100 tokens count as it is queued. At the reply's end, hours would go unchecked."""
    with TeamServer(whisper.folder, tmp_path / "keys.yaml", *FLAGS, *ranks.split()) as server:
        assert_transcribes(server.ready(), whisper, headers=ADMIN)
        [key] = server.new_keys(limited={"tokens-per-minute": 1})
        first, second = (post_form(server, audio_file(x), headers=key) for x in CLIPS[:2])
        assert (first[0], second[0]) == (200, 429) and "the prompt has 101" in second[1]


def test_it_takes_turns_in_memory_with_a_chat_model(whisper, tiny, tmp_path):
    """The form names no model, so the one that transcribes is woken."""
    flags = {"on-demand": True, "on-demand-timeout": 3600, **room_for_one()}
    with serve(tmp_path, {"chat": tiny.folder, "whisper": whisper.folder}, **flags) as server:
        for _ in range(2):
            assert_transcribes(server.ready(), whisper)
            server.tokens([1, 2], model="chat", max_tokens=1)
            assert report(server, "whisper")["status"] in ("sleeping", "unloaded")


def test_two_ranks_also_after_one_is_killed_with_clips_under_way(whisper):
    with Server(whisper.folder, *FLAGS, "-tp", 2, "--max-restarts", 1) as server:
        assert_transcribes(server.ready(), whisper)
        (worker := server.worker(1)).suspend()

        def kill():
            gauges = "vllm:num_requests_running", "vllm:num_requests_waiting"
            wait_for(lambda: sum(map(server.metric, gauges)) == len(CLIPS) or "Recov" in server.log)
            with suppress(psutil.NoSuchProcess):  # the watchdog may have been first
                worker.kill()

        assert_transcribes(server, whisper, kill)
        server.await_log("Recovered in")
