import os
import shutil

import pytest

# Selenium is given both programs, and must neither fetch others nor send statistics.
os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1280,1000",
]


def start_browser(profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, path):
        self.browser.get(path.resolve().as_uri())
        return self.settle()

    def settle(self):
        """Charts are drawn once they have a size."""
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        return self

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        (found,) = self.all(selector)
        return found

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return self.browser.execute_script(script, selector)

    def choose(self, label, text):
        next(option for option in self.all(f"select[aria-label={label}] option") if option.text == text).click()
        self.settle()


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not ((shutil.which("chromium") or shutil.which("chromium-browser")) and shutil.which("chromedriver")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver must be on PATH")
    with start_browser(tmp_path_factory.mktemp("chromium")) as driver:
        yield driver


@pytest.fixture
def page(browser):
    """The test also fails on any script error, and on anything that the page's policy had to block."""
    browser.get_log("browser")
    yield Page(browser)
    assert browser.get_log("browser") == []
