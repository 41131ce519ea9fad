"""Images as people send them, and the places that they may be read from."""

import asyncio
import base64
import struct
import zlib
from functools import partial

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from PIL import Image

from aioinfer.config.server import Config
from aioinfer.errors import OverloadedError
from aioinfer.multimodal import sources
from aioinfer.multimodal.budget import MediaBudget
from aioinfer.multimodal.decoding import decode, decoding_cost
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.sources import Sources
from aioinfer.multimodal.threads import MediaThreads
from tests.multimodal.making import picture, saved

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
PNG = saved(picture(5, 4))


def reader_of(reserve=lambda size: None, **flags):
    return partial(Sources(Config(**flags), MediaThreads()).read, modality="image", reserve=reserve)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *((saved(flat("RGB", RED), format), RED) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        (saved(flat("RGBA", (0, 0, 0, 0))), WHITE),
        (saved(flat("RGBA", (0, 0, 0, 127)), "WEBP", lossless=True), GREY),
        (saved(flat("LA", (0, 0))), WHITE),
        (saved(flat("P", 0), "GIF", transparency=0), WHITE),
        (saved(flat("RGB", RED).quantize()), RED),
        (saved(flat("L", 128), "JPEG"), GREY),
        (saved(flat("I;16", 128 << 8)), GREY),
        (saved(flat("1", 1)), WHITE),
        (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (saved(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", GREY)]), RED),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_it_has_the_colour_that_a_person_sees(data, colour):
    assert np.abs(np.asarray(decode(data), int) - colour).max() <= 3


def test_a_photo_is_turned_upright():
    upright, exif = picture(6, 4), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    stored = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode(stored).tobytes() == upright.tobytes()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is not a PNG"),
        (saved(picture(4, 4), "TIFF"), "is not a PNG"),
        (PNG[:60], "is damaged"),
        (claiming(9000, 9000), "more than 64,000,000 pixels"),
        (claiming(10**6, 10**6), "more than 64,000,000 pixels"),
        (claiming(1, 64_000_000), "a side of more than 65,535 pixels"),
    ],
    ids=["empty", "tiff", "cut", "large", "huge", "thin"],
)
def test_what_cannot_be_decoded_says_why(data, words):
    with pytest.raises(MediaError, match=words):
        decode(data)


def test_a_jpeg_costs_by_its_scans():
    photo = saved(Image.new("RGB", (2000, 1000)), "JPEG", progressive=True)
    body, last_scan = photo[:-2], photo[photo.rindex(b"\xff\xda") : -2]
    assert decoding_cost(photo) == 2_000_000
    assert decoding_cost(body + last_scan * 500) > 30_000_000
    with pytest.raises(MediaError, match="more than 1,000 scans"):
        decoding_cost(body + last_scan * 5000)


def test_damage_anywhere_is_an_image_or_a_refusal():
    random, refused = np.random.default_rng(0), 0
    for format in ["PNG", "JPEG", "WEBP", "GIF"] * 100:
        data = bytearray(saved(picture(9, 7), format))
        data[random.integers(len(data))] = random.integers(256)
        try:
            assert (
                decode(bytes(data[: random.integers(len(data) // 2, 2 * len(data))])).mode == "RGB"
            )
        except MediaError:
            refused += 1
    assert 0 < refused < 400


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{base64.b64encode(PNG).decode()}",
        f"DATA:;BASE64,{base64.encodebytes(PNG).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}",
        "data:image/png," + "".join(f"%{byte:02x}" for byte in PNG),
    ],
    ids=["wrong-type", "wrapped", "url-safe", "percents"],
)
async def test_data_urls(url):
    assert await reader_of()(url) == PNG


async def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for folder in allowed, tmp_path:
        (folder / "a b.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(tmp_path / "a b.png")
    read = reader_of(allowed_local_media_path=str(allowed))
    assert await read((allowed / "a b.png").as_uri()) == PNG
    for outside in "link.png", "../a b.png", "%2e%2e/a b.png", "%00":
        with pytest.raises(MediaError, match="--allowed-local-media-path"):
            await read(f"{allowed.as_uri()}/{outside}")
    with pytest.raises(MediaError, match="--allowed-local-media-path"):
        await reader_of()((allowed / "a b.png").as_uri())


@pytest.fixture
async def host():
    async def handle(request):
        server.paths.append(request.path)
        if to := request.query.get("to"):
            raise web.HTTPFound(to)
        if request.path == "/loop":
            raise web.HTTPFound("/loop")
        if request.path == "/slow":
            await asyncio.sleep(30)
        bodies = {"/a.png": PNG, "/large": bytes(2 << 20)}
        return web.Response(
            body=bodies.get(request.path), status=200 if request.path in bodies else 404
        )

    site = web.Application()
    site.router.add_get("/{name}", handle)
    async with LoopbackServer(site, host="127.0.0.1") as server:
        server.paths = []
        yield server


async def test_only_allowed_hosts_are_asked(host):
    read, url = reader_of(allowed_media_domains=("127.0.0.1",)), str(host.make_url("/"))
    with pytest.raises(MediaError, match="--allowed-media-domains"):
        await reader_of()(f"{url}a.png")
    assert host.paths == []
    assert await read(f"{url}old?to=/a.png") == PNG
    with pytest.raises(MediaError, match=r"'localhost'.*--allowed-media-domains"):
        await read(f"{url}old?to=http://localhost:{host.port}/secret")
    assert "/secret" not in host.paths


@pytest.mark.parametrize(
    ("path", "words"),
    [("gone", "status 404"), ("loop", "redirects"), ("large", "1 MiB"), ("slow", "within 1 s")],
)
async def test_a_fetch_is_bounded(host, monkeypatch, path, words):
    limits = sources.FetchLimits(1 << 20, 1 if path == "slow" else 60)
    monkeypatch.setitem(sources.LIMITS, "image", limits)
    with pytest.raises(MediaError, match=words):
        await reader_of(allowed_media_domains=("127.0.0.1",))(str(host.make_url(path)))


async def test_a_fetch_ends_when_the_budget_is_full(host):
    budget = MediaBudget(Config(max_queued_image_bytes=1 << 20))
    with budget.reserve(1), budget.reserve() as held:
        read = reader_of(held.grow, allowed_media_domains=("127.0.0.1",))
        with pytest.raises(OverloadedError, match="--max-queued-image-bytes"):
            await read(str(host.make_url("large")))
        assert held.size <= 1 << 19
