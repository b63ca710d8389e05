"""This module opens a report in the system's Chromium, through Playwright."""

import shutil
from contextlib import contextmanager

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
NO_DNS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def opened(report):
    """Yields the page, and then asserts that it logged nothing and requested only its own file."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=chromium, args=[*QUIET, NO_DNS]
        ).new_page()
        logged, requested = [], set()
        page.on("console", lambda message: logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(error))
        page.on("request", lambda request: requested.add(request.url))
        page.goto(report.as_uri())
        yield page
    assert (logged, requested) == ([], {report.as_uri()})
