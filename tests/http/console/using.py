"""What a user does on the console's page."""

from playwright.sync_api import expect

KEY = "s3cret-key"


def unlock(page, url, key=KEY):
    page.foreseen.append("401")
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    page.get_by_label("Temperature").fill("0")


def visit(page, server):
    page.goto(server.ready().url)
    page.get_by_label("Temperature").fill("0")


def choose(page, name):
    page.locator("#model").select_option(name)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def send(page, text):
    """Return the request's body, and the reply on the page."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json, last_reply(page)


def ask(page, text):
    body, reply = send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return body, reply


def last_reply(page):
    return page.locator(".log:not([hidden]) .reply").last


def pick(page, button, files):
    """`files` maps each name to a media type and the content."""
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(
        [{"name": name, "mimeType": type, "buffer": data} for name, (type, data) in files.items()]
    )


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def broken_words(page):
    """The words that the browser has split over two lines."""
    return page.evaluate(r"""() => {
        const broken = [];
        const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
        for (let text; (text = texts.nextNode()); ) {
            for (const word of text.data.matchAll(/\w+/g)) {
                const range = new Range();
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                const lines = new Set([...range.getClientRects()].map((box) => box.top));
                if (lines.size > 1) broken.push(word[0]);
            }
        }
        return broken;
    }""")
