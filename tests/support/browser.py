"""Headless Chromium that reaches nothing but loopback."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.controller import ServedController

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# Playwright itself turns off background networking, updates and the sandbox.
_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class BrowsedController(ServedController):
    def stop(self):
        """In another thread, because Playwright keeps an event loop running in this one."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().stop).result()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_ARGUMENTS)
