"""The pages that gym-core writes, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = '</td></script><img src=x onerror="document.title=1"><script>document.title=2</script> & <b>bold</b>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        yield page
        browser.close()
    assert faults == []


@pytest.mark.smoke
def test_the_index_can_be_searched_and_html_stays_text(gym, page):
    gym("env", "init", "--environment", "hostile", "--description", HOSTILE)
    gym("env", "index", "--output", "site", "--title", "<i>Ours</i>")
    page.goto((gym.folder / "site/index.html").as_uri())
    names = page.locator("tbody tr:visible td:first-child")
    assert (page.title(), names.count(), page.locator("img, b, i").count()) == ("<i>Ours</i>", 5, 0)
    page.screenshot(path=gym.folder / "index.png")
    page.fill("#query", "<B>bold")
    assert page.locator("tbody tr:visible td:last-child").all_inner_texts() == [HOSTILE]
    page.fill("#query", "games chance")
    page.select_option("#status", "validated")
    assert (names.all_inner_texts(), page.inner_text("#count")) == (["blackjack"], "1 of 5")
