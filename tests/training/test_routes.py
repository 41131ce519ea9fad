"""The training routes over HTTP, on two replicas of two ranks each."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actors.hosts.network import SECRET
from tests.lifecycle.faults import StepGate, inject
from tests.models.qwen4.making import make_qwen4
from tests.servers import Server, free_port, wait_for
from tests.training.making import PROMPT, assert_made_by, copy_of, make_versions
from tests.weights.checkpoints import read, retrained, write

pytestmark = pytest.mark.slow

GENERATE = "/inference/v1/generate"
FLAGS = "--dtype", "float32", "--server-dev-mode"
ENDLESS = {"token_ids": PROMPT, "sampling_params": {"ignore_eos": True, "logprobs": 0, "seed": 0}}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return make_versions(tmp_path_factory.mktemp("root"))


@pytest.fixture(scope="module")
def shared(versions):
    old = versions[0].folder
    flags = "-dp", 2, "-tp", 2, "--max-restarts", 9, "--weights-root", old.parent
    with Server(old, *FLAGS, *flags, "--max-num-seqs", 3, "--max-queued-requests", 1) as server:
        yield server.ready()


@pytest.fixture
def server(shared, versions):
    post(shared, "/wake_up")
    update(shared, versions[0].folder, "old")
    return shared


def post(server, path, body=None, **options):
    status, reply = server.call(path, body or {}, **options)
    assert status == 200, reply
    return reply


def update(server, folder, version):
    reply = post(server, "/update_weights", {"weight_dir": str(folder), "weight_version": version})
    assert reply == {"message": "Weights updated", "weight_version": version}


def check(choice, truths):
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    spans = choice["weight_versions"]
    assert [spans[0]["start"], spans[-1]["end"]] == [0, len(choice["token_ids"])]
    for span in spans:
        truth = truths[span["version"]]
        assert_made_by(truth, PROMPT, choice["token_ids"], logprobs, span["start"], span["end"])


def serves(server, truth, version, replicas="01"):
    """Return each replica's cached tokens."""
    body = ENDLESS | {"sampling_params": ENDLESS["sampling_params"] | {"max_tokens": 3}}
    cached = []
    for replica in replicas:
        reply = post(server, GENERATE, body, headers={"X-data-parallel-rank": replica})
        check(reply["choices"][0], {version: truth})
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    return cached


def whole(chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    content = [entry for each in choices for entry in (each["logprobs"] or {}).get("content", ())]
    tokens = [token for each in choices for token in each["token_ids"]]
    return choices[-1] | {"token_ids": tokens, "logprobs": {"content": content}}


def await_restarts(server, count):
    wait_for(lambda: server.log.count("Recovered in") == count, 360, "the restart")


def test_the_routes_are_off_without_the_flag(versions):
    with Server(versions[0].folder) as server:
        calls = {"/server_info": None, "/sleep": {}, GENERATE: ENDLESS, "/update_weights": b"["}
        for path, body in calls.items():
            status, reply = server.ready().call(path, body)
            assert status == 404 and "--server-dev-mode" in reply["error"]["message"]
        assert "/sleep" not in server.call("/openapi.json")[1]["paths"]


def test_only_an_administrator_may_call_them(versions, tmp_path):
    keys = {"keys": [{"name": "a", "key": "admin", "admin": True}, {"name": "u", "key": "user"}]}
    (tmp_path / "keys.yaml").write_text(json.dumps(keys))
    flags = "--keys-file", tmp_path / "keys.yaml"
    with Server(versions[0].folder, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        server.ready()
        for key, status in ("other", 401), ("user", 403), ("admin", 200):
            for path in "/resume", "/reset_prefix_cache":
                assert server.call(path, {}, headers={"x-api-key": key})[0] == status
        admin = {"x-api-key": "admin"}
        status, reply = server.call("/update_weights", {"weight_dir": "/"}, headers=admin)
        assert status == 403 and "--weights-root" in reply["error"]["message"]
        with server.open("/docs") as page:
            assert b"/update_weights" in page.read()


def test_the_replies_have_vllms_shapes(server):
    settings = server.call("/server_info?config_format=json")[1]["vllm_config"]
    wanted = {"dtype": "torch.float32", "quantization": None, "logprobs_mode": "raw_logprobs"}
    assert wanted.items() <= settings["model_config"].items()
    assert settings["lora_config"] is settings["weight_transfer_config"] is None
    assert settings["parallel_config"]["data_parallel_size"] == 2
    assert isinstance(server.call("/server_info")[1]["vllm_config"], str)
    for path, body, expected in [
        ("/get_world_size", None, {"world_size": 4}),
        ("/get_world_size?include_dp=False", None, {"world_size": 2}),
        ("/pause?mode=wait&clear_cache=false", b"", {"status": "paused"}),
        ("/is_paused", None, {"is_paused": True}),
        ("/release_kv_cache_memory", b"", {"status": "kv_cache_released"}),
        ("/sleep?level=2", b"", {"status": "sleeping", "level": 2}),
        ("/wake_up?tags=weights", b"", {"status": "sleeping", "tags": ["weights"]}),
        ("/is_sleeping", None, {"is_sleeping": True}),
        ("/wake_up", b"", {"status": "awake", "tags": None}),
        ("/is_sleeping", None, {"is_sleeping": False}),
        ("/resume", b"", {"status": "resumed"}),
        ("/abort_requests", {}, {"status": "aborted", "aborted": 0}),
        ("/reset_prefix_cache?reset_running_requests=true", b"", {"success": True}),
        ("/update_weight_version", {"new_version": "7"}, {"success": True, "new_version": "7"}),
        ("/weight_info", None, {"weight_version": "7"}),
    ]:
        assert server.call(path, body) == (200, expected), path
    for path in "/reset_encoder_cache", "/reset_mm_cache":
        with server.open(path, b"") as response:
            assert (response.status, response.read()) == (200, b"")

    spans = [{"version": "7", "start": 0, "end": 2}]
    fields = {"max_tokens": 2, "ignore_eos": True, "return_weight_versions": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for path, body in ("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", chat):
        assert post(server, path, body | fields)["choices"][0]["weight_versions"] == spans
        *_, last = server.stream(path, **body | fields)
        assert last["choices"][0]["weight_versions"] == spans


def test_tokens_in_and_out(server):
    params = {"max_tokens": 2, "n": 2, "logprobs": 2, "prompt_logprobs": 0, "output_kind": 2}
    params |= {"temperature": 0, "ignore_eos": True}
    body = {"request_id": "r", "token_ids": [1, 2], "features": None, "sampling_params": params}
    reply = post(server, GENERATE, body)
    assert (reply["request_id"], reply["output_mode"]) == ("generate-tokens-r", "tokens")
    assert [*map(bool, reply["prompt_logprobs"])] == [False, True]
    for choice in reply["choices"]:
        entry = choice["logprobs"]["content"][0]
        assert (entry["token_id"], entry["rank"]) == (choice["token_ids"][0], 1)
        assert [top["rank"] for top in entry["top_logprobs"]] == [1, 2]
        assert choice["finish_reason"] == "length" and "text" not in choice
    [choice, _] = post(server, GENERATE, body | {"output_mode": "text"})["choices"]
    assert isinstance(choice["text"], str) and "token" in choice["logprobs"]["content"][0]


def test_bad_calls_name_their_cause_and_harm_nothing(server, versions, tmp_path):
    old, new = versions
    outside = copy_of(new, tmp_path / "outside")
    (linked := old.folder.with_name("linked")).mkdir()
    (linked / "model.safetensors").symlink_to(outside / "model.safetensors")
    (indirect := old.folder.with_name("indirect")).mkdir()
    (indirect / "shards").symlink_to(linked)
    (indirect / "cycle").symlink_to(indirect)
    short = copy_of(new, old.folder.with_name("short"))
    write(short, dict([*read(short).items()][1:]))
    serves(server, old, "old")
    for path, body, cause in [
        ("/update_weights", {"weight_dir": str(outside)}, "leads out of"),
        ("/update_weights", {"weight_dir": f"../{tmp_path.name}/outside"}, "leads out of"),
        ("/update_weights", {"weight_dir": "linked"}, "leads out of"),
        ("/update_weights", {"weight_dir": "indirect"}, "leads out of"),
        ("/update_weights", {"weight_dir": "a\0"}, "not printable"),
        ("/update_weights", {"weight_dir": "missing"}, "cannot be read"),
        ("/update_weights", {"weight_dir": "short"}, "lacks"),
        ("/update_weights", {}, "`weight_dir` is required"),
        ("/update_weights", {"update_info": {"names": []}}, "pickles"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "pickles"),
        ("/start_weight_update", {}, "pickles"),
        ("/pause?mode=later", {}, "`mode`"),
        ("/sleep?level=3", {}, "`level`"),
        ("/wake_up?tags=weight", {}, "`tags`"),
        ("/release_kv_cache_memory", {}, "Pause"),
        (GENERATE, ENDLESS | {"token_ids": [999]}, "`token_ids` has token id 999"),
        (GENERATE, ENDLESS | {"features": {"mm_hashes": {}}}, "`features`"),
    ]:
        status, reply = server.call(path, body)
        assert status == 400 and cause in reply["error"]["message"], (path, reply)
    assert serves(server, old, "old") == [32, 32]


def test_streams_cross_an_update_and_a_sleep_and_are_aborted_by_name(server, versions):
    old, new = versions
    assert serves(server, old, "old") == [0, 0]
    streams = [server.stream(GENERATE, **ENDLESS, request_id=name) for name in "ab"]
    chunks = [[next(stream)] for stream in streams]
    update(server, "old-retrained", "new")
    post(server, "/sleep?mode=keep&level=2")
    post(server, "/wake_up")
    for replica in "01":  # these steps are enough to compute the streams again, however long
        body = {"prompt": [1], "max_tokens": 256, "ignore_eos": True}
        post(server, "/v1/completions", body, headers={"X-data-parallel-rank": replica})
    post(server, "/pause?mode=keep")
    for name, stream, seen in zip(("a", "generate-tokens-b"), streams, chunks, strict=True):
        assert post(server, "/abort_requests", {"request_ids": [name]})["aborted"] == 1
        choice = whole([*seen, *stream])
        assert choice["finish_reason"] == "abort"
        assert [span["version"] for span in choice["weight_versions"]] == ["old", "new"]
        check(choice, {"old": old, "new": new})
    server.await_idle()


def test_a_full_queue_does_not_keep_a_trainer_out(server, versions):
    post(server, "/pause?mode=keep")
    with ThreadPoolExecutor(7) as threads:
        waiting = [threads.submit(post, server, GENERATE, ENDLESS) for _ in range(7)]
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == 7)
        assert server.call(GENERATE, ENDLESS)[0] == 429
        update(server, versions[1].folder, "new")
        post(server, "/pause")
    assert {each.result()["choices"][0]["finish_reason"] for each in waiting} == {"abort"}
    assert server.call(GENERATE, ENDLESS)[0] == 503
    assert server.call("/health")[0] == 200
    post(server, "/resume")
    assert serves(server, versions[1], "new") == [0, 0]


@pytest.mark.parametrize(("rank", "level"), [(1, None), (2, None), (3, 1), (1, 2), (2, 2)])
def test_a_restart_comes_back_with_the_new_weights_and_asleep(server, versions, rank, level):
    update(server, versions[1].folder, "new")
    if level:
        post(server, f"/sleep?level={level}")
    restarts = server.log.count("Recovered in")
    server.worker(rank).kill()
    await_restarts(server, restarts + 1)
    assert server.call("/is_sleeping")[1]["is_sleeping"] == bool(level)
    post(server, "/wake_up")
    serves(server, versions[1], "new")


def test_a_request_outlasts_a_restart_and_then_the_weights_are_gone(versions, tmp_path):
    old, new = versions
    flags = "-pp", 2, "--max-restarts", 2, "--weights-root", tmp_path
    gate = StepGate(tmp_path)
    with Server(old.folder, *FLAGS, *flags, env=gate.env) as server, ThreadPoolExecutor() as thread:
        update(server.ready(), copy_of(new, tmp_path / "new"), "new")
        with gate.closed():
            reply = thread.submit(serves, server, new, "new", "0")
            wait_for(lambda: server.metric("vllm:num_requests_running"))
            server.worker(1).kill()
            server.await_log("Replacing the workers")
        reply.result()
        await_restarts(server, 1)

        shutil.rmtree(tmp_path / "new")
        server.worker(1).kill()
        assert server.wait(360) == 70
        assert "cannot load version 'new' of the weights" in server.log


def test_a_rank_that_dies_in_the_load_comes_back_with_the_new_weights(versions, tmp_path):
    old, new = versions
    dying = f"""
        from aioinfer.runner.rank_model import RankModel
        @before(RankModel, "load")
        def die_once(*_):
            if RANK and not os.path.exists(mark := {str(tmp_path / "died")!r}):
                open(mark, "w").close()
                os._exit(1)
    """
    flags = "-tp", 2, "--max-restarts", 1, "--weights-root", old.folder.parent
    with Server(old.folder, *FLAGS, *flags, env=inject(tmp_path, dying)) as server:
        update(server.ready(), new.folder, "new")
        serves(server, new, "new", "0")
        await_restarts(server, 1)


@pytest.mark.parametrize("ranks", ["-tp", "-dp"])
def test_an_update_reaches_another_host(versions, ranks):
    old, new = versions
    flags = *FLAGS, ranks, 2, "--nnodes", 2, "--master-port", free_port()
    with (
        Server(old.folder, *flags, "--weights-root", old.folder.parent, env=SECRET) as first,
        Server(old.folder, *flags, "--node-rank", 1, env=SECRET),
    ):
        update(first.ready(), new.folder, "new")
        post(first, "/sleep?level=2")
        post(first, "/wake_up")
        serves(first, new, "new", "01" if ranks == "-dp" else "0")


def test_replicas_that_share_a_host_table_all_get_the_new_one(tmp_path):
    folder = make_qwen4(tmp_path / "model", "odd").folder
    other = retrained(folder)
    body = {"prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": 0}

    def scores(server, replica):
        reply = post(server, "/v1/completions", body, headers={"X-data-parallel-rank": replica})
        entries = reply["choices"][0]["prompt_logprobs"][1:]
        return [each["logprob"] for entry in entries for each in entry.values()]

    with Server(other, *FLAGS) as fresh:
        expected = pytest.approx(scores(fresh.ready(), "0"), abs=1e-3)
    with Server(
        folder, *FLAGS, "-dp", 2, "--max-restarts", 1, "--weights-root", tmp_path
    ) as server:
        assert scores(server.ready(), "0") != expected
        update(server, other, "new")
        assert [scores(server, replica) for replica in "01"] == [expected] * 2
        server.worker(1).kill()
        await_restarts(server, 1)
        assert [scores(server, replica) for replica in "01"] == [expected] * 2
