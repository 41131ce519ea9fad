"""A chat that meets a limit: the page names the true cause, and loses nothing on the way on."""

import pytest
from playwright.sync_api import expect

from tests.http.console.using import ask, fits_a_phone, last_reply, pick, press, visit
from tests.multimodal.files import audio_file, footage, tone, video_file
from tests.multimodal.making import data_url, picture, saved
from tests.multimodal.watching import WatchingModel
from tests.servers import Server
from tests.tiny import make_scripted

PNG = "image/png"
SMALL = saved(picture(40, 24))
LARGE = saved(picture(200, 200))  # 120 kB of noise: the body's limit has room for one
PASTE = """async url => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt());
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([bytes], "pasted.png", {type: "image/png"}));
    document.getElementById("prompt").dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""


@pytest.fixture(scope="module")
def short(browser, tmp_path_factory):
    make_scripted(folder := tmp_path_factory.mktemp("short"), ["Yes", "!"])
    with Server(folder, "--max-model-len", 128) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def watching(browser, tmp_path_factory):
    folder = WatchingModel(tmp_path_factory.mktemp("watching"), "gemma4-small").folder
    flags = (
        *("--limit-mm-per-prompt", '{"image": 2}', "--max-body-bytes", 1 << 18),
        *("--media-io-kwargs", '{"video": {"num_frames": 2}}', "--served-model-name", "eye"),
    )
    with Server(folder, *flags) as server:
        yield server.ready()


@pytest.fixture
def seeing(page, watching):
    visit(page, watching)
    page.get_by_label("Max tokens").fill("1")
    return page


def attach(page, files):
    pick(page, "Attach", files)
    for name in files:
        expect(page.get_by_label(f"Remove {name}")).to_be_visible()


def refused(page, text):
    """Return the notice for a message that the page or the server turns down."""
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(last_reply(page).locator(".problem")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value(text)
    return last_reply(page)


def test_max_tokens_beyond_the_context_is_no_full_conversation(page, short):
    visit(page, short)
    ask(page, "One")
    page.get_by_label("Max tokens").fill("8192")
    ask(page, "Two")
    expect(page.locator(".answer")).to_have_text(["Yes!"] * 2)


@pytest.mark.parametrize("length", [200, 100_000])
def test_a_message_that_is_too_long_is_told_apart_from_a_full_conversation(page, short, length):
    page.foreseen.append("400")
    visit(page, short)
    ask(page, "One")
    notice = refused(page, "a" * length)
    expect(notice).to_contain_text("This message does not fit, even in a new conversation")
    expect(notice).to_contain_text("128")
    expect(notice.get_by_role("button")).to_have_count(0)

    page.get_by_label("System prompt").fill("a" * length)
    expect(refused(page, "Two")).to_contain_text("This message and the system prompt do not fit")
    expect(page.locator(".asked")).to_have_text(["One"])


def test_turns_are_dropped_only_once_the_new_request_is_accepted(page, short):
    page.foreseen += ["400", "503"]
    visit(page, short)
    turns = [f"Message number {turn}" for turn in range(4)]
    for turn in turns[:3]:
        ask(page, turn)
    notice = refused(page, turns[3])
    expect(notice).to_contain_text("The conversation is full: the model's context is 128 tokens")

    page.route("**/completions", lambda route: route.fulfill(status=503))
    press(page, "Send in a new conversation")
    expect(last_reply(page)).to_contain_text("status 503")
    expect(page.locator(".asked")).to_have_text(turns[:3])

    page.unroute("**/completions")
    refused(page, turns[3])
    press(page, "Forget the older half and send")
    expect(page.locator(".asked")).to_have_text(turns[2:])
    expect(page.locator(".answer")).to_have_text(["Yes!"] * 2)


def test_a_way_on_is_offered_only_if_it_has_room(page, short):
    page.foreseen.append("400")
    visit(page, short)
    ask(page, "One")
    ask(page, "b" * 40)
    notice = refused(page, "c" * 70)
    expect(notice.get_by_role("button")).to_have_text(["Send in a new conversation"])
    press(page, "Send in a new conversation")
    expect(page.locator(".answer")).to_have_text(["Yes!"])


def test_images_are_attached_pasted_and_removed(seeing):
    page = seeing
    second = picture(24, 40)
    pick(
        page,
        "Attach",
        {"a.png": (PNG, SMALL), "b.png": (PNG, SMALL), "c.txt": ("text/plain", b"c")},
    )
    expect(page.get_by_text("c.txt was not attached: it is no image")).to_be_visible()
    page.evaluate(PASTE, data_url(second))
    expect(page.get_by_text("eye takes at most 2 images at once")).to_be_visible()
    page.get_by_label("Remove a.png").click()
    page.evaluate(PASTE, data_url(second))
    expect(page.locator("#attached img")).to_have_count(2)
    body, reply = ask(page, "Compare")
    *images, text = body["messages"][0]["content"]
    assert [x["image_url"]["url"] for x in images] == [data_url(SMALL), data_url(second)]
    assert text["text"] == "Compare"
    expect(reply.locator("footer")).to_contain_text("1 token in")
    expect(page.locator(".asked img")).to_have_count(2)
    assert fits_a_phone(page)


def test_video_and_audio_are_attached(seeing):
    clip = "video/mp4", video_file(footage(4, 40, 22))
    attach(seeing, {"a.mp4": clip, "b.wav": ("audio/wav", audio_file(tone(0.2)))})
    body, reply = ask(seeing, "What?")
    assert [x["type"] for x in body["messages"][0]["content"]] == ["video_url", "audio_url", "text"]
    expect(reply.locator("footer")).to_contain_text("1 token in")


@pytest.mark.parametrize(
    ("earlier", "new", "cause"),
    [
        ([LARGE], LARGE, "and the server takes 256 KiB"),
        ([SMALL, SMALL], SMALL, "eye takes at most 2 images at once, and this request has 3"),
    ],
    ids=["bytes", "count"],
)
def test_earlier_images_count_and_can_be_forgotten(seeing, earlier, new, cause):
    page = seeing
    attach(page, {f"{index}.png": (PNG, data) for index, data in enumerate(earlier)})
    ask(page, "One")
    attach(page, {"new.png": (PNG, new)})
    notice = refused(page, "Two")
    expect(notice).to_contain_text(cause)
    expect(notice).to_contain_text("Earlier images and other files count")
    expect(notice).not_to_contain_text("--")
    with page.expect_request("**/completions") as sent:
        press(page, "Forget the earlier files and send")
    assert sent.value.post_data_json["messages"][0]["content"] == "One"
    expect(last_reply(page).locator("footer")).to_contain_text("1 token in")
    expect(page.locator(".asked").first).to_contain_text("Forgotten: 0.png")
    expect(page.locator(".asked img")).to_have_count(1)


def test_a_proxys_limit_and_a_file_that_can_never_fit(seeing):
    page = seeing
    page.foreseen.append("413")
    pick(page, "Attach", {"huge.png": (PNG, LARGE * 2)})
    expect(page.get_by_text("and a request has room for 192 KiB")).to_be_visible()

    def limit(route):
        is_large = len(route.request.post_data) > len(LARGE)
        return route.fulfill(status=413) if is_large else route.continue_()

    ask(page, "One")
    page.route("**/{completions,tokenize}", limit)
    attach(page, {"a.png": (PNG, LARGE)})
    notice = refused(page, "Two")
    expect(notice).to_contain_text("even in a new conversation. The request is larger")
    expect(notice.get_by_role("button")).to_have_count(0)


def test_a_corrupt_image_is_named_and_can_be_removed(seeing):
    page = seeing
    page.foreseen.append("400")
    attach(page, {"good.png": (PNG, SMALL)})
    ask(page, "One")
    name = "<b>$&.png"
    attach(page, {name: (PNG, b"no picture")})
    notice = refused(page, "Two")
    expect(notice.locator(".problem")).to_contain_text(f"{name} ")
    expect(notice).not_to_contain_text("Image 2")
    expect(page.locator("#attached")).to_have_text(f"{name}\N{MULTIPLICATION SIGN}")

    press(page, "Clear")
    expect(page.locator("#attached li")).to_have_count(0)
    assert ask(page, "Three")[0]["messages"] == [{"role": "user", "content": "Three"}]
