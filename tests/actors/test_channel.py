import asyncio
import socket

import msgspec
import pytest

from aioinfer.actors.channel import MAX_FRAME, Channel, frame
from aioinfer.actors.protocol import Failed, Heartbeat, Ping, Report

MESSAGES = [Heartbeat("a"), Failed("", "é" * 300, Heartbeat(ticks=2**40)), Heartbeat("b")]


class End:
    """A channel, and all that it has reported: messages, and then why it closed."""

    def __init__(self):
        self.heard = asyncio.Queue()
        self.channel = Channel(Report, self.heard.put_nowait, self.heard.put_nowait)

    async def hear(self, count):
        async with asyncio.timeout(20):
            return [await self.heard.get() for _ in range(count)]


@pytest.fixture
async def pair():
    end, (ours, theirs) = End(), socket.socketpair()
    await end.channel.open(ours)
    with theirs:
        yield end, theirs
    end.channel.close()


async def test_frames_may_be_cut_anywhere():
    data = b"".join(map(frame, MESSAGES))
    for cut in range(len(data)):
        end = End()
        end.channel.data_received(data[:cut])
        end.channel.data_received(data[cut:])
        assert await end.hear(3) == MESSAGES and end.heard.empty()


async def test_sending_never_waits_for_a_peer_that_is_not_reading(pair):
    (sender, theirs), receiver = pair, End()
    messages = [Heartbeat(letter * (4 << 20)) for letter in "ab"] + MESSAGES
    for message in messages:
        sender.channel.send(frame(message))
    await receiver.channel.open(theirs.dup())
    assert await receiver.hear(5) == messages
    receiver.channel.close()


async def test_a_peer_that_goes_mid_frame_is_reported_and_sending_stays_harmless(pair):
    end, theirs = pair
    theirs.sendall(frame(MESSAGES[0]) + frame(MESSAGES[1])[:-1])
    theirs.close()
    assert await end.hear(2) == [MESSAGES[0], "closed its connection"]
    end.channel.send(frame(Ping()))


def framed(body):
    return len(body).to_bytes(4) + body


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ((MAX_FRAME + 1).to_bytes(4), f"sent a frame of {MAX_FRAME + 1} bytes"),
        (frame(Ping()), "sent a malformed frame"),  # a command, and no report
        (framed(b""), "sent a malformed frame"),
        (framed(b"\xc1"), "sent a malformed frame"),
        (framed(msgspec.msgpack.encode(["Heartbeat", 5])), "sent a malformed frame"),
        (frame(Heartbeat("ab")).replace(b"ab", b"\xff\xff"), "sent a malformed frame"),
    ],
    ids=["too large", "another kind", "empty", "not msgpack", "wrong type", "not UTF-8"],
)
async def test_a_bad_frame_closes_the_channel_and_nothing_after_it_is_heard(pair, data, reason):
    end, theirs = pair
    theirs.sendall(frame(MESSAGES[0]) + data + frame(MESSAGES[2]))
    message, why = await end.hear(2)
    assert message == MESSAGES[0] and why.startswith(reason)
    theirs.settimeout(20)
    assert theirs.recv(1) == b""
