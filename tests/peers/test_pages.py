"""The pages that gym-core writes, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.command import write_jsonl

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
    assert (page.title(), names.count(), page.locator("img, b, i").count()) == ("<i>Ours</i>", 6, 0)
    page.screenshot(path=gym.folder / "index.png")
    page.fill("#query", "<B>bold")
    assert page.locator("tbody tr:visible td:last-child").all_inner_texts() == [HOSTILE]
    page.fill("#query", "games chance")
    page.select_option("#status", "validated")
    assert (names.all_inner_texts(), page.inner_text("#count")) == (["blackjack"], "1 of 6")


POLICY = f"""
import os, signal
from gym_core import items

def script(request):
    turn = len(request.conversation) // 2
    request.draft.version = 3 + turn // 2
    if request.rollout_id == "60-0" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if request.seed % 50 == 0:
        raise ValueError({HOSTILE!r})
    call = items.function_call("increment_counter", dict(count=1 + request.seed % 7 % 2))
    return [call] if request.seed % 4 else {HOSTILE!r}
"""


@pytest.mark.smoke
def test_a_report_of_ten_thousand_rollouts_can_be_browsed_and_model_text_stays_text(gym, page):
    (gym.folder / "policy.py").write_text(POLICY)
    rows = [{"responses_create_params": {"input": "Count to 3."}, "initial_count": 0, "expected_count": 3}] * 100
    write_jsonl(gym.folder / "rows.jsonl", rows)
    run = "eval run --environment counter --input rows.jsonl --engine scripted --model policy.py:script -o out.jsonl"
    for status in (-9, 1):
        gym(*run.split(), "--capture-tokens", "--num-repeats", 2, status=status)
    for name in ("out.jsonl", "out_failures.jsonl", "out_training_rows.jsonl"):
        own = gym.rows(name)
        copies = (row | {"_ng_task_index": row["_ng_task_index"] + 100 * n} for n in range(50) for row in own)
        write_jsonl(gym.folder / name, copies)
    gym("eval", "report", "out.jsonl")
    page.goto((gym.folder / "out_report.html").as_uri())
    expect(page.locator("#count")).to_have_text("1 to 25 of 10000")
    assert page.locator("#lives td:nth-child(5)").all_inner_texts() == ["killed", "ended"]

    longest = max(gym.rows(), key=lambda row: (row["response"]["usage"]["output_tokens"], row["_ng_task_index"]))
    page.fill("#find", name := f"{longest['_ng_task_index']}-{longest['_ng_rollout_index']}")
    expect(page.locator("#transcript h3")).to_contain_text(f"Rollout {name}: reward")
    assert page.locator(".item.model pre").last.inner_text() == HOSTILE
    assert page.locator(".strip span[title*='mask 1']").all_inner_texts()[:3] == ["v3", "v3", "v4"]
    page.fill("#find", "")
    page.select_option("#order", "highest reward")
    page.click("#next")
    page.locator("#list tr").nth(3).click()
    expect(page.locator("#transcript h3")).to_contain_text("reward 1")
    page.screenshot(path=gym.folder / "report.png", full_page=True)
    page.select_option("#kind", "failed")
    expect(page.locator("#transcript pre")).to_contain_text(HOSTILE)
    assert (page.title(), page.locator("img, pre *, td *").count()) == ("out.jsonl", 0)
