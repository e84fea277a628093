"""Real Chromium, found on PATH, that can reach nothing but this machine."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from support import HOST

# Without 3D, since the UI would draw its graph in software, on every core.
_QUIET = ("gpu", "3d-apis", "quic", "background-networking", "component-update", "sync")


@contextlib.contextmanager
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Chromium must be on PATH"
    flags = [f"--disable-{each}" for each in _QUIET]
    flags.append(f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        page.set_default_timeout(120_000)
        yield page
        browser.close()
