"""Two hosts with a real network between them."""

import json
import time

from tests import reference
from tests.actors.hosts.network import ADDRESSES, SECRET, two_hosts
from tests.servers import Server, is_gone

PROMPTS = [[n, *range(n * 19)] for n in range(3)]
DEADLINE = 4


def test_they_serve_until_a_partition_ends_both_within_the_deadline(tiny):
    flags = f"-tp 2 -pp 2 -n 2 --master-addr {ADDRESSES[0]} --step-timeout {DEADLINE}".split()

    def host(number):
        arguments = [tiny.folder, *flags, "--dtype", "float32", "--node-rank", number]
        return Server(*arguments, env=SECRET, launcher=network.launcher(number))

    def ask(**body):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **body}
        return network.curl(0, f"{first.url}/v1/completions", "-d", json.dumps(body))

    with two_hosts() as network, host(1) as second, host(0) as first:
        first.ready()
        choices = json.loads(ask(prompt=PROMPTS, max_tokens=8).communicate()[0])["choices"]
        assert [each["token_ids"] for each in choices] == [
            reference.greedy(tiny, prompt, 8) for prompt in PROMPTS
        ]
        assert "through cable" in second.log

        workers = first.descendants() + second.descendants()
        with ask(prompt="a", max_tokens=30_000, stream=True) as stream:
            stream.stdout.readline()
            network.cut()
            cut_at = time.monotonic()
            assert [first.wait(), second.wait()] == [70, 70]
            assert time.monotonic() - cut_at < 2 * DEADLINE + 2
            assert f"{ADDRESSES[1]}) are not answering (cut off" in stream.stdout.read()
        assert "ranks 2, 3 on host 1 (" in first.log
        assert f"Nothing came from host 0 ({ADDRESSES[0]})" in second.log
        assert len(workers) == 2 and all(map(is_gone, workers))
