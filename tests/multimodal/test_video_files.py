"""Video files of phones and browsers, and those that are damaged, too large or no video at all."""

import io
import struct

import av
import numpy as np
import pytest

from aioinfer.multimodal import video
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.video import VideoFile
from tests.multimodal.files import all_frames, audio_file, footage, tone, video_file

FRAMES = footage(48)
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0"
X264 = "keyint=12:min-keyint=12:bframes=3:b-adapt=0:open-gop=1"
FILES = {
    "h264": {"g": "12", "bf": "2", "sound": tone(1)},
    "h264-open-gop": {"x264-params": X264},
    "h264-fragments": {"g": "12", "live": True, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc-mov": {"format": "mov", "codec": "libx265", "x265-params": X265},
    "hevc-hdr": {"codec": "libx265", "pixels": "yuv420p10le"}
    | {"x265-params": f"{X265}:colorprim=bt2020:transfer=arib-std-b67:colormatrix=bt2020nc"},
    "mpeg4": {"codec": "mpeg4", "g": "12", "bf": "2"},
    "mkv": {"format": "matroska", "g": "12"},
    "vp8-browser": {"format": "webm", "codec": "libvpx", "g": "12", "live": True},
    "vp9-browser": {"format": "webm", "codec": "libvpx-vp9", "g": "12", "live": True},
}


def scanned(data):
    file = VideoFile(data)
    assert not any(file.scan())
    return file


def frames_of(data, indices=(0,)):
    return np.stack([x for x in scanned(data).frames(list(indices)) if x is not None])


@pytest.mark.parametrize("name", FILES)
def test_chosen_frames_equal_those_of_a_whole_decode(name):
    data = video_file(FRAMES, 30, **FILES[name])
    file, right = scanned(data), all_frames(data)
    assert (file.num_frames, file.fps) == (48, 30)
    for indices in [*([index] for index in range(48)), [0, 0, 11, 12, 35, 47, 47], range(48)]:
        np.testing.assert_array_equal(frames_of(data, indices), right[indices])


def test_only_the_frames_after_a_keyframe_are_decoded(monkeypatch):
    data = video_file(FRAMES, g="12", bf="0", sc_threshold="0")
    monkeypatch.setattr(video, "MAX_DECODED_PIXELS", 6 * 64 * 48)
    assert len(frames_of(data, [1, 37])) == 2
    with pytest.raises(MediaError, match="pixels decoded"):
        next(scanned(data).frames([11]))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip", [False, True])
def test_a_phones_rotation(degrees, hflip):
    data = video_file(FRAMES[:3], rotation={"degrees": degrees, "hflip": hflip})
    right = np.rot90(all_frames(data), degrees // 90, (1, 2))
    np.testing.assert_array_equal(frames_of(data, range(3)), right[:, :, ::-1] if hflip else right)


def test_a_trimmed_video_starts_where_its_edit_list_says():
    data = video_file(FRAMES, ticks=range(-5, 43))
    assert scanned(data).num_frames == len(all_frames(data)) == 43
    np.testing.assert_array_equal(frames_of(data, [0, 42]), all_frames(data)[[0, 42]])


def test_a_screen_recordings_frames_are_true_to_their_times():
    """Ten frames in the first second, and the last of them stays until the tenth second."""
    data = video_file(FRAMES[:11], 10, "webm", "libvpx", ticks=[*range(10), 100], live=True)
    assert scanned(data).fps == 1
    np.testing.assert_array_equal(frames_of(data, [0, 5, 10]), all_frames(data)[[0, 9, 10]])


def with_erasure(data):
    """Erase the end of the first frame."""
    with av.open(io.BytesIO(data)) as container:
        packet = next(container.demux(video=0))
    end, count = packet.pos + packet.size, 200
    return data[: end - count] + bytes(count) + data[end:]


def claiming(width, height):
    data = video_file(FRAMES[:2])
    start = data.rindex(b"avc1") + 28
    return data[:start] + struct.pack(">HH", width, height) + data[start + 4 :]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "is not an MP4"),
        (lambda: b"ffconcat version 1.0\nfile private.mp4\n", "is not an MP4"),
        (lambda: video_file(FRAMES)[:2000], "or is damaged"),
        (lambda: (x := video_file(FRAMES, format="matroska", g="4"))[: len(x) // 2], "is damaged"),
        (lambda: with_erasure(video_file(FRAMES)), "is damaged"),
        (lambda: audio_file(tone(1), format="ipod", codec="aac"), "has no video track"),
        (lambda: video_file(FRAMES[:2], format="matroska", codec="ffv1"), "codec that is not"),
        (lambda: video_file(FRAMES[:2], 1, ticks=[0, 7300], bf="0"), "longer than 7,200 seconds"),
        (lambda: video_file(FRAMES[:2], 1, "webm", "libvpx", ticks=[0, 7300], live=True), "7,200"),
        (lambda: claiming(7680, 4320), "frames of more than 16,777,216 pixels"),
    ],
)
def test_bad_files_are_named(make, words):
    with pytest.raises(MediaError, match=words):
        frames_of(make())


def test_a_header_that_understates_the_size_is_found_out(monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", 3000)
    file = scanned(claiming(16, 16))
    with pytest.raises(MediaError, match="frames of more than 3,000 pixels"):
        list(file.frames([0]))


def test_too_many_frames(monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAMES", 47)
    with pytest.raises(MediaError, match="more than 47 frames"):
        scanned(video_file(FRAMES))
