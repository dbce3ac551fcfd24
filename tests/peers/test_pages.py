"""The pages that gym-core writes, in headless Chromium. Any request, error or breach of their policy fails a test."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from gym_adapters.storage.runs import Run
from gym_core.rollout.metrics import Tally
from support import seen
from support.command import Gym, write_jsonl

pytestmark = pytest.mark.smoke

HOSTILE = '</td></script><img src=x onerror="document.title=1"><script>document.title=2</script> & <u>$title</u>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SHOP = ["--environment", "seen.py:Shop", "--engine", "scripted", "--model", "seen.py:script"]
PHONE = {"width": 390, "height": 800}

NOTE_SWALLOWED_KEYS = """() => {
  window.swallowed = [];
  addEventListener("keydown", (event) => event.defaultPrevented && swallowed.push(event.key));
}"""
LINES_OF_TEXT = """(element) => {
  const range = new Range();
  range.selectNodeContents(element);
  return range.getClientRects().length;
}"""
# The lowest contrast of any text that is shown, against the first background behind it.
LOWEST_CONTRAST = """() => {
  const lightness = (colour) => {
    const channels = colour.match(/[\\d.]+/g).map((each) => each / 255);
    const [r, g, b] = channels.map((each) => (each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeValue?.trim());
  const shown = [...document.querySelectorAll("main *")].filter((each) => hasText(each) && each.checkVisibility());
  const ratios = shown.map((each) => lightness(getComputedStyle(each).color) / lightness(behind(each)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A run of 10 tasks with 3 rollouts each, which was killed once. Tasks 2, 3 and 4 fail."""
    with Gym(tmp_path_factory.mktemp("shop")) as gym:
        shutil.copy(seen.__file__, gym.folder)
        write_jsonl(gym.folder / "rows.jsonl", seen.rows(10))
        (gym.folder / "kill").touch()
        run = ["eval", "run", *SHOP, "-i", "rows.jsonl", "-o", "out.jsonl", "--num-repeats", 3, "--capture-tokens"]
        for status in (-9, 1):
            gym(*run, status=status)
        gym("eval", "report", "out.jsonl")
        yield gym


@pytest.fixture
def report(shop):
    return (shop.folder / "out_report.html").as_uri()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The bundled workloads, of which `counter` is shadowed, and three more."""
    with Gym(tmp_path_factory.mktemp("catalog")) as gym:
        gym("env", "init", "--environment", "counter", "--description", HOSTILE)
        gym("env", "init", "--benchmark", "aime25")
        (gym.folder / "environments/<u>odd").mkdir()
        (gym.folder / "environments/<u>odd/manifest.yaml").write_text(json.dumps({"description": HOSTILE}))
        gym("env", "index", "--output", "site", "--title", "<u>Ours</u>")
        yield gym


@pytest.fixture
def catalog(site):
    return (site.folder / "site/index.html").as_uri()


def listed(page):
    return page.locator("#list b")


def heading(page):
    return page.locator("#detail :is(h2, h3)[tabindex]:visible")


def report_of(folder, results, failures=()):
    write_jsonl(folder / "out.jsonl", results)
    write_jsonl(folder / "out_failures.jsonl", failures)
    Run(folder / "out.jsonl").write_report(folder / "out.html")
    return (folder / "out.html").as_uri()


def test_failures_are_grouped_and_each_can_be_read(page, report):
    page.goto(report)
    assert page.locator("#lives td:nth-child(5)").all_inner_texts() == ["killed", "ended"]
    assert page.locator("#failures td:first-child").all_inner_texts() == ["6", "3"]
    page.get_by_role("link", name="KeyError: …").click()
    expect(listed(page)).to_have_text(["2-0", "2-1", "2-2", "4-0", "4-1", "4-2"])
    listed(page).nth(1).click()
    expect(heading(page)).to_have_text("Rollout 2-1: failed: environment_error")
    expect(page.locator(".entry.prompt pre")).to_have_text("What does item 2 cost?")
    expect(page.locator(".entry.call pre").last).to_have_text('{"item":"plum"}')
    expect(page.locator(".entry").last).to_contain_text("KeyError: 'plum'")


def test_a_transcript_hides_nothing_across_a_weight_update(page, report):
    page.goto(f"{report}#id=0-2")
    labels = [
        "instructions",
        "user",
        "reasoning",
        "calls read_log",
        "output of read_log",
        "calls look",
        "output of look",
    ]
    expect(page.locator(".entry > small")).to_have_text([*labels, "calls price", "output of price", "assistant"])
    expect(page.locator("details", has_text="Verifier")).to_contain_text("vague")
    page.locator("summary", has_text="Tools").click()
    expect(page.get_by_text("What an item costs.")).to_be_visible()
    expect(page.locator(".entry img")).to_have_js_property("naturalWidth", 48)
    turns = [re.compile(each) for each in ("Prompt", "0turn reward 0.25.*version 3", "version 3", "version 4", "n 4")]
    expect(page.locator(".turn")).to_have_text(turns)
    assert [run.get_attribute("title")[-9:] for run in page.locator(".strip .trained").all()[1:3]] == [
        "version 3",
        "version 4",
    ]
    expect(page.locator(".key")).to_have_text(["v3", "v4"])
    expect(page.locator(".entry.reply pre")).to_have_css("direction", "rtl")

    output = page.locator(".entry.output").first
    assert len(seen.LOG) > 50_000 and "needle" not in output.inner_text()
    output.get_by_role("button").click()
    assert output.locator("pre").text_content() == seen.LOG


def test_search_and_filters_have_addresses_that_survive_a_reload(page, report):
    page.goto(report)
    page.get_by_label("Search").fill('NEEDLE "about 4"')
    expect(listed(page)).to_have_text(["0-1"])
    expect(page.locator("#detail mark")).to_have_text(["needle", "About 4"])
    page.get_by_label("Search").fill('"about 4"')
    expect(listed(page)).to_have_text(["0-1", "1-0", "5-2", "6-1", "7-0", "8-2", "9-1"])
    page.get_by_label("Field").select_option("aisle")
    page.get_by_label("Value").fill("fruit")
    expect(listed(page)).to_have_text(["0-1", "6-1", "8-2"])
    listed(page).nth(1).click()
    expect(heading(page)).to_have_text("Rollout 6-1: reward 0.1")

    page.reload()
    expect(heading(page)).to_have_text("Rollout 6-1: reward 0.1")
    expect(listed(page)).to_have_text(["0-1", "6-1", "8-2"])
    expect(page.get_by_label("Value")).to_have_value("fruit")
    page.get_by_role("link", name="Next", exact=True).click()
    expect(heading(page)).to_contain_text("8-2")
    page.go_back()
    expect(heading(page)).to_contain_text("6-1")

    page.get_by_role("link", name="Clear").click()
    expect(page.locator("#count")).to_have_text("1 to 25 of 30")
    page.get_by_label("Reward to").press_sequentially("0.05")
    expect(listed(page)).to_have_text(["0-2", "1-1", "5-0", "6-2", "7-1", "8-0", "9-2"])
    views = {"q=zerodivision": "1 to 3 of 3", "q=9-2": "1 to 1 of 1", "page=9": "26 to 30 of 30", "q=(": "1 to 9 of 9"}
    for address, count in (views | {"q=absent": "No rollout matches"}).items():
        page.goto(f"{report}#{address}")
        expect(page.locator("#count")).to_have_text(count)
    page.goto(f"{report}#order=highest&id=77-0")
    expect(heading(page)).to_have_text("This report has no rollout 77-0")
    expect(listed(page).nth(1)).to_have_text("1-2")


def test_siblings_and_forks_stand_side_by_side_from_where_they_part(page, report, shop):
    page.goto(f"{report}#id=0-0")
    page.get_by_role("link", name="0-2: reward 0").click()
    page.reload()
    expect(page.locator(".parting")).to_have_text("They part in turn 2.")
    left, right = page.locator(".pair .entry.call").all()
    assert ("pear" in left.inner_text(), "melon" in right.inner_text()) == (True, True)
    assert left.bounding_box()["y"] == right.bounding_box()["y"]

    shop("eval", "fork", "out.jsonl", "0-1", "--turn", 2, *SHOP, "-o", "fork.jsonl", "--num-repeats", 2)
    shop("eval", "report", "fork.jsonl", "--parent", "out.jsonl")
    page.goto((shop.folder / "fork_report.html").as_uri())
    expect(listed(page)).to_have_text(["0-0", "0-1"])
    expect(page.locator(".turn", has_text="from the parent")).to_have_count(2)
    page.get_by_role("link", name="parent-0-1").click()
    expect(page.locator(".pair .entry.call pre")).to_have_text(['{"item":"pear"}', '{"item":"plum"}'])


@pytest.mark.parametrize("name", ["report", "catalog"])
def test_the_keyboard_goes_through_the_list_and_out_of_it(page, name, request):
    page.goto(request.getfixturevalue(name))
    links = page.locator("#list a")
    links.first.click()
    expect(heading(page)).to_be_focused()
    page.evaluate(NOTE_SWALLOWED_KEYS)

    links.first.focus()
    for key in ("Control+f", "Control+c", "ArrowDown", "ArrowUp", "Shift+Tab"):
        page.keyboard.press(key)
    expect(page.locator("#list :focus")).to_have_count(0)
    for link in links.all():
        page.keyboard.press("Tab")
        expect(link).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Back to the list")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(heading(page)).to_contain_text(listed(page).last.inner_text())
    expect(heading(page)).to_be_focused()
    page.get_by_role("link", name="Back to the list").press("Enter")
    expect(links.last).to_be_focused()
    assert page.evaluate("swallowed") == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(("name", "chosen"), [("report", "2-1"), ("catalog", "gsm8k")])
def test_a_page_fits_a_phone_and_can_be_read_in_both_schemes(page, name, chosen, scheme, request):
    def check():
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5

    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme=scheme)
    page.goto(request.getfixturevalue(name))
    link = page.locator("#list a", has_text=chosen)
    expect(link).to_be_visible()
    expect(page.locator("body")).to_have_css("color", re.compile(r"rgb\(2\d\d," if scheme == "dark" else r"rgb\(\d\d,"))
    check()
    link.click()
    expect(heading(page)).to_be_in_viewport()
    assert page.locator("#detail").bounding_box()["width"] > 340
    check()
    page.get_by_role("link", name="Back to the list").click()
    expect(link).to_be_in_viewport()


def test_a_table_by_field_fits_a_phone_with_its_numbers_whole(page, tmp_path):
    name = "verifier_metadata_" * 4
    results = [{"_ng_task_index": task, "reward": task % 2, name: "category_" * 6 * (task % 2)} for task in range(2400)]
    run = Run(write_jsonl(tmp_path / "out.jsonl", results))
    run.write_report(tmp_path / "out.html", tally=Tally(by=[name, f"{name}x"]))
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "out.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    for number in ("1,200", "1.000"):
        cell = page.locator("#by-0").get_by_role("cell", name=number, exact=True).first
        assert cell.evaluate(LINES_OF_TEXT) == 1


def test_a_long_name_that_a_model_made_up_does_not_widen_the_page(page, tmp_path):
    call = {"type": "function_call", "name": "look" * 50, "arguments": "{}"}
    page.set_viewport_size(PHONE)
    page.goto(report_of(tmp_path, [{"reward": 0, "response": {"output": [call]}}]) + "#id=0-0")
    expect(page.locator(".entry.call")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_markup_in_every_field_stays_text(page, tmp_path):
    parts = [{"type": "input_text", "text": HOSTILE}]
    parts += [{"type": "input_image", "image_url": url} for url in (HOSTILE, f"data:image/png;base64,{HOSTILE}")]
    tools = [{"type": "function", "name": HOSTILE, "description": HOSTILE}]
    request = {
        "instructions": HOSTILE,
        "input": [{"role": HOSTILE, "content": parts}],
        "tools": tools,
        HOSTILE: HOSTILE,
    }
    response = {
        "output": [
            {"type": "reasoning", "summary": parts[:1]},
            {"type": "function_call", "name": HOSTILE, "arguments": HOSTILE, "call_id": "a"},
            {"type": "function_call_output", "output": HOSTILE, "call_id": "a"},
            {"type": HOSTILE},
        ],
        "metadata": {"ng_termination_reason": HOSTILE},
        "_gym_turns": [{"id": "a", "seat": HOSTILE}],
        "_gym_files": [{"call_id": "a", "tool": HOSTILE, "removed": [HOSTILE]}],
    }
    task = {"responses_create_params": request, HOSTILE: HOSTILE, "__proto__": HOSTILE}
    result = task | {"response": response, "reward": 1, "_gym_fork": {"rollout_id": HOSTILE, "turn": 0}}
    failure = dict.fromkeys(("failure_kind", "_ng_failure_message", "_ng_failure_stage"), HOSTILE)
    failure |= {"_gym_task": task, "_gym_transcript": response, "_ng_task_index": 0, "_ng_rollout_index": 1}
    address = report_of(tmp_path, [result], [failure])

    for view, shown in (
        ("id=0-0", "0-0"),
        ("id=0-1&q=<img", "0-1"),
        ("id=0-0&with=0-1", "0-0"),
        (f"id={HOSTILE}", "<img"),
    ):
        page.goto(f"{address}#{view}")
        expect(heading(page)).to_contain_text(shown)
        assert (page.title(), page.locator("main :is(img, u, script)").count()) == ("out.jsonl", 0)
    page.goto(f"{address}#id=0-0")
    expect(page.locator(".entry.output pre")).to_have_text(HOSTILE)
    expect(page.locator(".entry.files small")).to_have_text(f"files changed by {HOSTILE}")
    expect(page.locator("#failures a")).to_have_text(HOSTILE)


def test_ten_thousand_rollouts_can_be_browsed_and_searched(page, tmp_path):
    def result(number):
        response = {"output": [{"role": "assistant", "content": f"Answer {number}. " + "Some words. " * 20}]}
        return {"responses_create_params": {"input": "Go."}, "response": response, "reward": number % 7}

    page.goto(report_of(tmp_path, map(result, range(10_000))))
    expect(page.locator("#count")).to_have_text("1 to 25 of 10,000")
    page.get_by_role("button", name="Next page").click()
    expect(page.locator("#count")).to_have_text("26 to 50 of 10,000")
    page.get_by_label("Search").press_sequentially("9876.")
    expect(listed(page)).to_have_text(["9876-0"])
    expect(page.locator(".entry.reply")).to_contain_text("Answer 9876.")


def test_the_catalog_is_searched_by_words_and_filtered(page, catalog):
    page.goto(catalog)
    page.get_by_label("Search").fill("AIME 2025")
    expect(listed(page)).to_have_text(["aime25"])
    page.get_by_label("Search").fill("chance games")
    expect(listed(page)).to_have_text(["blackjack"])
    page.get_by_label("Search").fill("")
    page.get_by_label("Kind").select_option("benchmark")
    page.get_by_label("Domain").select_option("math")
    page.get_by_label("Status").select_option("validated")
    listed(page).click()
    page.reload()
    expect(listed(page)).to_have_text(["gsm8k"])
    expect(heading(page)).to_have_text("gsm8k")
    expect(page.locator("article:visible")).to_contain_text("own checks passed")
    commands = page.locator("article:visible pre").all_inner_texts()
    assert [each.split(" gsm8k")[0] for each in commands] == [
        "gym list environments",
        "gym eval prepare --benchmark",
        "gym eval run --benchmark",
    ]


def test_the_catalog_shows_what_is_shadowed_and_markup_stays_text(page, catalog, site):
    page.goto(f"{catalog}#status=shadowed")
    expect(listed(page)).to_have_text(["counter"])
    expect(page.locator("article:visible pre")).to_have_count(0)
    page.get_by_role("link", name="takes its place").click()
    expect(page.locator("article:visible p").first).to_have_text(HOSTILE)
    assert (page.title(), page.locator("main :is(img, u, script)").count()) == ("<u>Ours</u>", 0)
    site(*page.locator("article:visible pre").first.inner_text().split()[1:])
    page.goto(f"{catalog}#status=broken")
    expect(page.locator("article:visible pre")).to_have_text("gym env validate '<u>odd' --kind environment")
