import random
from collections import Counter

from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.replicas.policy import CacheAwarePolicy
from aioinfer.specs.messages import Limits

SYSTEM = [7] * 160


def policy_of(replicas=2, blocks=10_000, has_prefix_cache=True):
    limits = Limits(
        max_length=4096, max_num_seqs=8, max_num_batched_tokens=64, block_size=16, blocks=blocks
    )
    policy = CacheAwarePolicy(replicas, limits, has_prefix_cache)

    def choose(prompt, loads=(0,) * replicas, key=0, media=()):
        return policy.choose(policy.hashes(key, prompt, media), dict(enumerate(loads)))

    return choose


def test_a_conversation_stays_unless_its_replica_is_much_busier():
    choose, prompt = policy_of(), [1] * 64
    assert choose(prompt) == 0
    for turn in range(50):
        prompt += [turn] * 20
        assert choose(prompt, loads=(30, 10)) == 0
    assert choose(prompt + [0] * 20, loads=(32, 10)) == 1


def test_agents_that_start_together_with_one_system_prompt_spread_out():
    choose, loads = policy_of(4), [0] * 4
    for agent in range(8):
        loads[choose(SYSTEM + [agent] * 32, loads)] += 1
    assert max(loads) <= 3 and sorted(loads)[1] > 0


def test_so_do_conversations_that_come_one_at_a_time_and_each_keeps_its_replica():
    choose, draw = policy_of(4), random.Random(0)
    prompts = [SYSTEM + [number] * 32 for number in range(200)]
    homes = [choose(prompt) for prompt in prompts]
    assert set(Counter(homes).values()) == {50}
    for number in draw.choices(range(200), k=1000):
        prompts[number] += [draw.randrange(99)] * 16
        assert choose(prompts[number]) == homes[number]


def test_a_few_questions_about_one_document_share_its_prefill():
    choose = policy_of(8)
    assert {choose(SYSTEM + [question] * 32) for question in range(8)} == {0}


def test_another_key_or_image_is_another_prefix():
    def image(digest):
        return [MediaSpan(2, 6, Crop(b"", digest, (2, 2), False), 0)]

    choose = policy_of(3)
    assert [choose(SYSTEM, media=image(each)) for each in (b"a", b"b", b"a")] == [0, 1, 0]
    assert choose(SYSTEM, key=1, media=image(b"a")) == 2


def test_what_a_cache_cannot_hold_is_forgotten():
    choose = policy_of(blocks=12)
    assert choose(SYSTEM) == choose(SYSTEM, loads=(1, 0)) == 0
    assert choose([1] * 400, loads=(0, 1)) == 0
    assert choose(SYSTEM, loads=(1, 0)) == 1
    uncached = policy_of(has_prefix_cache=False)
    assert [uncached(SYSTEM) for _ in range(4)] == [0, 1, 0, 1]
