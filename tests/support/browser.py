"""Debian's Chromium, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def opened(report):
    """Afterwards it has logged no error, and has asked for nothing but the file."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=chromium, args=[*QUIET, NO_NAMES]
        ).new_page()
        said, asked = [], set()
        page.on("console", lambda message: said.append(message.text))
        page.on("pageerror", lambda error: said.append(error))
        page.on("request", lambda request: asked.add(request.url))
        page.goto(report.as_uri())
        yield page
    assert (said, asked) == ([], {report.as_uri()})
