"""The console and /docs, in headless Chromium.

Every test also fails on a request to another origin, a key in a URL, or an error in the browser.
"""

import os
import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.console.using import KEY

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    urls, errors = [], []

    def on_dialog(dialog):
        if dialog.type != "confirm":
            errors.append(dialog.message)
        dialog.accept()

    with browser.new_context() as context:
        # On a busy machine, the page must not take a slow answer for a server that has gone.
        context.add_init_script("AbortSignal.timeout = () => new AbortController().signal")
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.foreseen = []  # Chromium logs each failed request, also one that the page handles
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", on_dialog)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield page
    assert (
        len({urlsplit(url).netloc for url in urls if not url.startswith(("data:", "blob:"))}) == 1
    )
    assert not [url for url in urls if KEY in url]
    foreseen = [f"Failed to load resource: .*{cause}" for cause in page.foreseen]
    assert not [error for error in errors if not any(re.match(each, error) for each in foreseen)]
