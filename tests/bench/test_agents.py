import pytest

from bench.cpu import agents
from tests.servers import Server
from tests.text.templates import QWEN
from tests.tiny import make_scripted

SCRIPT = [
    *("<think>", "Let me look at the start.", "</think>"),
    *("<tool_call>", '{"name": "read_file", "arguments": {"path": "setup.py"}}', "</tool_call>"),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    make_scripted(folder := tmp_path_factory.mktemp("agent"), SCRIPT, template=QWEN)
    with Server(folder, "--hf-overrides.max_position_embeddings", 8192) as server:
        yield server.ready().url


@pytest.mark.parametrize("name", agents.AGENTS)
def test_ten_turns_hit_all_that_is_unchanged(url, name):
    row = agents.measure(name, agents.AGENTS[name](url, 200), url, turns=10)
    assert row.problem is None
    assert row.figures["cached_tokens"] >= row.figures["unchanged_tokens"] > 9 * 1500


def test_a_prompt_whose_start_changes_is_a_failure(url, monkeypatch):
    monkeypatch.setattr(agents, "_BILLING", "a header that is not dropped")
    assert agents.measure("", agents.MessagesAgent(url, 200), url, turns=2).problem
