"""What the release offered and stored still works. Additions pass; removals and changes fail."""

import copy
import json
import re
import shutil
import signal
import socket

import pytest

from aioinfer.cli import flags
from tests.checkpoint.mock_hub import MockHub
from tests.released import observing
from tests.released.comparing import Schemas, lost_values
from tests.released.observing import CALLS, FOLDER_MARK, KEYED_CALLS, STORED, STORED_EARLIER
from tests.servers import Server
from tests.tiny import BOS

# The deliberate changes since the release. Each has an upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {"allowed-origins"}
CHANGED_REPLIES = {
    "max_tokens past the context": {"status": 200, "body": {"usage": {"total_tokens": 512}}},
    "truncated on the left": {"body": {"choices": [{"prompt_token_ids": [BOS, *b"ime"]}]}},
    "turn without content": {"status": 400},
    "page elsewhere": {"status": 403},
    "prompt of another key": {"body": {"usage": {"prompt_tokens_details": {"cached_tokens": 0}}}},
    "response of another key": {"status": 404},
}
"""From a call's name to what its reply must hold now."""


def released(name, folder=STORED):
    return json.loads((STORED / f"{name}.json").read_text().replace(FOLDER_MARK, str(folder)))


def copy_of(source, parent):
    folder = shutil.copytree(source, parent / "stored", symlinks=True)
    state = folder / "lora.json"
    state.write_text(state.read_text().replace(FOLDER_MARK, str(folder)))
    return folder


def lost_replies(old, new):
    expected = {name: CHANGED_REPLIES.get(name, reply) for name, reply in old.items()}
    return list(lost_values(expected, new))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return copy_of(STORED, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def hub():
    hub = MockHub()
    yield hub
    hub.stop()


@pytest.fixture(scope="module")
def server(stored, hub):
    """Started from the release's Hub cache and --lora-state file."""
    with observing.serve(stored, hub) as server:
        yield server.ready()
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    assert json.loads((stored / "lora.json").read_text()) == released("lora", stored)


@pytest.fixture(scope="module")
def replies(server):
    return observing.replies(server, CALLS)


def test_flags_keep_their_spellings_choices_and_defaults():
    now = observing.flags()
    for name, (synopsis, meaning) in released("flags").items():
        assert name in now
        new_synopsis, new_meaning = now[name]
        names, *values = synopsis.replace(", ", ",").split()
        new_names, *new_values = new_synopsis.replace(", ", ",").split()
        assert {*names.split(",")} <= {*new_names.split(",")}, name  # with `[no-]` if it is on
        assert len(values) == len(new_values), name
        if values and "|" in values[0]:
            assert {*values[0].split("|")} <= {*new_values[0].split("|")}, name
        if values and values[0].endswith("..."):
            assert new_values[0].endswith("..."), name
        if name in CHANGED_DEFAULTS:
            continue
        default, new_default = map(observing.stated_default, (meaning, new_meaning))
        if default and not new_default:  # it depends on the machine now, and is told in words
            assert default in re.findall(r"\w+", new_meaning.replace(",", "")), name
        else:
            assert new_default == default, name


def test_vllms_flags_are_still_known():
    words = [
        word
        for flag, takes_value in released("vllm_flags").items()
        for word in [flag, "1"][: 1 + takes_value]
    ]
    known = observing.run(*words, "--version")
    assert known.returncode == 0, known.stderr
    assert observing.run(*words, "--no-such-flag").returncode == 78


def test_the_commands_in_the_releases_docs_are_accepted():
    for arguments in released("commands").values():
        assert flags.parse(arguments, {}).command == arguments[0]


def test_the_library_keeps_its_names_and_signatures():
    now = observing.library()
    for name, old in released("library").items():
        name = re.sub(r"^LLM\b", "AsyncLLM", name)  # the class that `open` yields was renamed
        assert name in now
        assert {*old["is"]} <= {*now[name]["is"]}, name
        parameters = now[name]["parameters"]
        positional = [each for each in old["parameters"] if each[1].startswith("POSITIONAL")]
        assert parameters[: len(positional)] == positional, name
        assert all(each in parameters for each in old["parameters"]), name
        added = [each for each in parameters if each not in old["parameters"]]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def lost_routes(document):
    schemas = Schemas(released("schemas"), document["components"]["schemas"])
    for path, operations in released("routes").items():
        if path == "/console.json":  # the release's docs call it the page's own, and not stable
            continue
        for method, old in operations.items():
            if new := document["paths"].get(path, {}).get(method):
                yield from schemas.lost_in_operation(old, new, f"{method} {path}")
            else:
                yield f"{method} {path} is gone"


def test_routes_keep_their_fields(server):
    assert list(lost_routes(server.call("/openapi.json")[1])) == []


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda schema: schema["properties"].update(new={"type": "string"}), None),
        (lambda schema: schema["properties"].pop("seed"), "seed is gone"),
        (lambda schema: schema["properties"].update(seed={"type": "string"}), "is no integer"),
        (lambda schema: schema["properties"]["stream"].update(default=True), "default"),
        (lambda schema: schema["required"].append("seed"), "required"),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(change, complaint):
    schemas = copy.deepcopy(released("schemas"))
    change(schemas["CompletionRequest"])
    lost = list(lost_routes({"paths": released("routes"), "components": {"schemas": schemas}}))
    assert any(complaint in line for line in lost) if complaint else not lost


def test_replies_keep_their_fields_and_their_seeded_tokens(replies, stored):
    assert lost_replies(released("replies", stored), replies) == []


def test_replies_to_clients_with_keys(stored):
    with observing.serve_with_keys(stored) as server:
        now = observing.replies(server.ready(), KEYED_CALLS)
    assert lost_replies(released("keyed_replies", stored), now) == []


def test_each_exempted_reply_is_one_that_changed():
    old = released("replies") | released("keyed_replies")
    for name, now in CHANGED_REPLIES.items():
        assert list(lost_values(now, old[name])), name


def test_other_names_of_routes_still_answer(server):
    for path in ("/v1/classify", "/score", "/rerank", "/v2/rerank"):
        assert server.call(path, {})[0] == 400, path


def test_metrics_keep_their_names_types_and_labels(server, replies):
    now = observing.metrics(server)
    for name, old in released("metrics").items():
        assert now[name]["type"] == old["type"], name
        assert {*old["labels"]} <= {*now[name]["labels"]}, name


def test_the_releases_hub_cache_starts_with_no_question_to_the_hub(server, hub):
    assert hub.requests == []


def test_the_earlier_releases_hub_cache_and_adapters_still_open(hub, tmp_path):
    with observing.serve(copy_of(STORED_EARLIER, tmp_path), hub) as server:
        now = observing.replies(server.ready(), {"adapter": CALLS["adapter"]})
    assert lost_replies({"adapter": released("replies")["adapter"]}, now) == []
    assert hub.requests == []


@pytest.mark.parametrize("source", [STORED, STORED_EARLIER], ids=lambda path: path.name)
def test_a_releases_batch_results_are_resumed(source, tmp_path):
    stored = copy_of(source, tmp_path)
    finished = observing.run_batch(stored)
    assert finished.returncode == 65, finished.stderr  # for the line that is no request
    assert "already has 3 of 4 results" in finished.stderr
    before, after = (
        {each["custom_id"]: each for each in map(json.loads, path.read_text().splitlines())}
        for path in (source / "results.jsonl", stored / "results.jsonl")
    )
    assert list(lost_values(before.pop(None), after.pop(None))) == []
    assert after == before


def test_exit_codes_of_a_start_that_fails(stored, tmp_path):
    assert observing.run("--port", "many").returncode == 78
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert observing.run(tmp_path, "--port", taken.getsockname()[1]).returncode == 75
    (folder,) = stored.glob("hub/*/snapshots/*")
    with Server(folder, "--pipeline-parallel-size", 2) as server:
        server.worker(1).kill()
        assert server.wait() == 70
