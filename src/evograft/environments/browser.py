"""A website as an environment, in real Chromium."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from evograft.core.errors import InputError, missing_extra
from evograft.core.task import Task
from evograft.environments.base import Environment, tool

T = TypeVar("T")
PATIENCE_MS = 15_000
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-quic")
_driver = ThreadPoolExecutor(1)  # Playwright's objects belong to the thread that made them


class Browser(Environment):
    """Subclass it, and set `url`. Only its host and those in `hosts` can be reached.

    Each episode has cookies of its own. The agent sees the page's accessibility tree.
    """

    url = ""
    hosts: Sequence[str] = ()

    def create(self, task: Task) -> None:
        if not (host := urlsplit(self.url).hostname):
            raise InputError(f"Set the `url` of {type(self).__name__}, like http://localhost:8000.")
        self._page = _driver.submit(lambda: _chromium(host, *self.hosts).new_page()).result()
        try:
            self.on_page(lambda page: page.set_default_timeout(PATIENCE_MS))
            self.on_page(lambda page: page.goto(self.url))
        except Exception:
            Browser.release(self)
            raise

    def on_page(self, work: Callable[[Any], T]) -> T:
        """Calls `work` with Playwright's page, as in an `evaluate` of your own."""
        return _driver.submit(work, self._page).result()

    def observe(self) -> str:
        return str(self.on_page(lambda page: page.locator("body").aria_snapshot()))

    @tool
    def open(self, path: str) -> str:
        """Go to a path of this site, such as /."""
        address = urljoin(self.url, path)
        if urlsplit(address)[:2] != urlsplit(self.url)[:2] or "\\" in address:
            raise ValueError("That is not on this site.")
        self.on_page(lambda page: page.goto(address))
        return self.observe()

    @tool
    def click(self, name: str) -> str:
        """Click the link, button or checkbox of this name."""
        return self._use(name, ("link", "button", "checkbox", "radio"), lambda it: it.click())

    @tool
    def fill(self, name: str, text: str) -> str:
        """Type into the field of this name."""
        return self._use(name, ("textbox", "searchbox", "spinbutton"), lambda it: it.fill(text))

    @tool
    def select(self, name: str, option: str) -> str:
        """Choose an option in the list of this name."""

        def choose(menu: Any) -> None:
            if not menu.get_by_role("option", name=option, exact=True).count():
                raise ValueError(f"{name} has no option {option!r}.")
            menu.select_option(label=option)

        return self._use(name, ("combobox", "listbox"), choose)

    def release(self) -> None:
        self.on_page(lambda page: page.context.close())

    def _use(self, name: str, roles: Sequence[str], act: Callable[[Any], object]) -> str:
        def work(page: Any) -> None:
            found = (page.get_by_role(role, name=name, exact=True) for role in roles)
            if (element := next((each for each in found if each.count()), None)) is None:
                raise ValueError(f"This page has no {roles[0]} or the like named {name!r}.")
            act(element.first)
            page.wait_for_load_state()

        self.on_page(work)
        return self.observe()


@cache
def _playwright() -> Any:
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        raise missing_extra("A website", "browser") from None
    return sync_playwright().start()


@cache
def _chromium(*hosts: str) -> Any:
    driver = _playwright().chromium
    found = (*map(shutil.which, _PROGRAMS), driver.executable_path)
    program = os.environ.get("EVOGRAFT_BROWSER") or next(filter(None, found))
    if not os.path.isfile(program):
        raise InputError(
            "No Chromium was found. Install it, run `playwright install chromium`, or put its "
            "path in EVOGRAFT_BROWSER."
        )
    rules = ", ".join(["MAP * ~NOTFOUND", *(f"EXCLUDE {host}" for host in hosts)])
    flags = [*_QUIET, "--no-proxy-server", f"--host-resolver-rules={rules}"]
    return driver.launch(executable_path=program, args=flags)
