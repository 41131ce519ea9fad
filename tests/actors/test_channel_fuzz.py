"""Whatever bytes reach a channel, it hears messages of its kind or closes, and never raises."""

from itertools import pairwise
from pathlib import Path
from typing import get_args
from unittest.mock import Mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.actors import commands
from aioinfer.actors import protocol as p
from aioinfer.actors.channel import MAX_FRAME, Channel, frame
from aioinfer.actors.hosts import protocol as h
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.specs.messages import (
    Admission,
    Limits,
    Logprob,
    Masks,
    SamplingParams,
    Step,
    StepResult,
)
from aioinfer.specs.parallel import ParallelState
from tests.fuzz import fuzz
from tests.models.lora.making import make_adapter

KINDS = {"ToRank": p.ToRank, "Report": p.Report, "ToHost": h.ToHost, "FromHost": h.FromHost}
CUTS = st.lists(st.integers(0, 3000), max_size=4)
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 2**64 - 1, float("inf"), "", "Ping", b"", b"\xff"])
    | st.builds(msgspec.msgpack.Ext, st.sampled_from([-1, 0]), st.binary(max_size=12))
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(0, 1), inner),
    max_leaves=4,
)
# Headers that promise 4 GiB, nesting that would overflow a stack, and a byte that means nothing.
TRAPS = [bytes([code]) + b"\xff" * 4 for code in b"\xc6\xc9\xdb\xdd\xdf"]
TRAPS += [b"\x91" * 100_000, b"\x81\x00" * 100_000, b"\x81\x90", b"\x81\x80", b"\xc1"]


@pytest.fixture(scope="module")
def samples(tiny, tmp_path_factory):
    config = Config(model=str(tiny.folder), speculative_config={"method": "ngram"})
    checkpoint = find_checkpoint(config, Progress())
    make_adapter(tiny, folder := tmp_path_factory.mktemp("adapter"), target_modules=["q_proj"])
    sampling = SamplingParams(biases={1: 2.0}, stop_tokens=(3,), logprobs=1)
    result = StepResult([[1]], [Logprob(0, 1, -0.5, 1, [2], [-0.1])])
    return [
        p.Open(config, ParallelState(1, 2, 1)),
        p.Load(checkpoint.encoded_spec, find_weights(config, checkpoint, Progress()), 3),
        p.Call(1, commands.ReadAdapter(1, read_adapter(Path(folder), checkpoint.projections, 16))),
        Step([Admission(0, 0, 5, 0, 7, sampling)], b"", b"", b"1234", b"1234", 1, [(0, 1)]),
        p.Loaded(
            Limits(max_length=8, max_num_seqs=1, max_num_batched_tokens=8, block_size=4, blocks=2)
        ),
        *(
            p.Connect(3, ("a", 1)),
            Masks(b"1"),
            p.Flush(),
            p.Call(0, commands.DropAdapter(1)),
            p.Ping(),
        ),
        *(p.Opened("cpu", False, "gloo", 1), p.Connected(), result),
        *(p.Answer(1, b"\xc0"), p.Heartbeat(), p.Failed("", "é", p.Heartbeat())),
        *(h.Hello(1, "b", {"a": "b"}), h.Farewell("a", "b"), h.Prompt(0, b"1234")),
        *(h.Relayed(1, result), h.Lost(1, "died"), h.Leaving(), p.Reopen(1)),
        *(h.Referral("a", 1), h.Restart(1), h.Spawn(1, [2]), h.Spawned(1, 2)),
        *(h.Tunnel(1, b"12"), h.Exited(1, "died")),
    ]


def hear(kind, data, cuts=()):
    """Return the messages, and why it hung up if it did. A closed transport delivers no more."""
    heard, reasons, transport = [], [], Mock(["abort"])
    channel = Channel(kind, heard.append, reasons.append)
    channel.connection_made(transport)
    for start, stop in pairwise([0, *sorted(cuts), None]):
        channel.data_received(data[start:stop])
        if transport.abort.called:
            channel.connection_lost(None)
            break
    return heard, reasons


def replace_a_part(data, value):
    """Somewhere in a decoded message, put anything, or one element more or fewer."""
    if not (value and isinstance(value, list | dict)) or data.draw(st.integers(0, 5)) == 5:
        if isinstance(value, list) and data.draw(st.booleans()):
            return data.draw(st.sampled_from([value[:-1], [*value, value]]))
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    value[key] = replace_a_part(data, value[key])
    return value


def damaged(data, message):
    body = frame(message)[4:]
    if data.draw(st.booleans()):
        return msgspec.msgpack.encode(replace_a_part(data, msgspec.msgpack.decode(body)))
    at = data.draw(st.integers(0, len(body)))
    junk = data.draw(st.sampled_from(TRAPS) | st.binary(max_size=3))
    return body[:at] + junk + body[at + data.draw(st.sampled_from([0, len(junk), len(body)])) :]


@pytest.mark.parametrize("name", KINDS)
def test_a_link_carries_each_message_of_its_kind_and_no_other(samples, name):
    own = [each for each in samples if isinstance(each, KINDS[name])]
    assert set(map(type, own)) == set(get_args(KINDS[name]))
    assert hear(KINDS[name], b"".join(map(frame, own))) == (own, [])
    for other in samples:
        if other not in own:
            heard, [reason] = hear(KINDS[name], frame(other))
            assert not heard and reason.startswith("sent a malformed frame")


@pytest.mark.parametrize("name", KINDS)
@fuzz(150)
@given(st.data(), CUTS)
def test_a_damaged_frame_is_a_message_or_the_last(samples, name, data, cuts):
    kind = KINDS[name]
    message = data.draw(st.sampled_from([each for each in samples if isinstance(each, kind)]))
    body = damaged(data, message)
    stream = frame(message) + len(body).to_bytes(4) + body + frame(message)
    heard, reasons = hear(kind, stream, cuts)
    if reasons:
        assert heard == [message] and reasons[0].startswith("sent a malformed frame")
    else:
        assert heard[::2] == [message, message] and isinstance(heard[1], kind)
        assert not hear(kind, frame(heard[1]))[1]  # a host relays what it hears


@fuzz(150)
@given(st.sampled_from(list(KINDS.values())), st.binary(min_size=4, max_size=40), CUTS)
def test_noise_is_awaited_or_refused_by_its_length(kind, noise, cuts):
    heard, reasons = hear(kind, noise, cuts)
    size = int.from_bytes(noise[:4])
    assert not heard and bool(reasons) == (size > MAX_FRAME or size <= len(noise) - 4)
