"""A request of many prompts could hold far more pixels than the model's length allows one."""

from tests.multimodal.test_pooling import FLAGS, TALL, WIDE, content, make_embedder
from tests.servers import Server


def test_only_a_single_prompt_may_exceed_the_budget_of_pixels(tmp_path):
    make_embedder(tmp_path)
    with Server(tmp_path, *FLAGS, "--max-queued-image-bytes", 1000) as server:
        body = {"query": "a", "documents": [content(WIDE), content(TALL)]}
        status, reply = server.ready().call("/v1/rerank", body)
        assert (status, reply["error"]["param"]) == (400, "documents")
        assert "--max-queued-image-bytes" in reply["error"]["message"]
        body["documents"] = ["b", content(WIDE, TALL)]
        assert server.call("/v1/rerank", body)[0] == 200
        server.await_idle()
