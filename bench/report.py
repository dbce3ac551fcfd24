"""How long a large report takes to write, open and search. It needs Playwright, and `chromium` on the path."""

import argparse
import json
import random
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from gym_adapters.storage.runs import Run
from gym_core import items


def result(number, rng, words, turns):
    def text(length):
        return " ".join(rng.choices(words, k=length))

    output = []
    for turn in range(turns):
        call = items.function_call("bash", {"command": text(10)}, f"call_{turn}")
        output += [items.reasoning(text(40)), call, items.function_call_output(call["call_id"], text(100))]
    return {
        "responses_create_params": {"input": text(100)},
        "response": {"output": [*output, items.assistant_message(f"answer{number}.")]},
        "reward": rng.random(),
        "level": number % 5,
        "_ng_task_index": number // 8,
        "_ng_rollout_index": number % 8,
    }


@contextmanager
def timed(what):
    began = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - began:.2f} s")


def browse(path, rollouts):
    def wait_for_count(text):
        page.wait_for_function("(text) => document.getElementById('count').value.endsWith(text)", arg=text)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with timed("Opening it"):
            page.goto(path.as_uri())
            page.wait_for_selector("#detail h3")
        with timed("The first search"):
            page.get_by_label("Search").fill(f"answer{rollouts - 1}.")
            wait_for_count(" of 1")
        with timed("The next search"):
            page.get_by_label("Search").fill("answer")
            wait_for_count(f" of {rollouts:,}")


def main(rollouts, turns):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 9))) for _ in range(3000)]
    with tempfile.TemporaryDirectory() as folder:
        results, page = Path(folder, "out.jsonl"), Path(folder, "out.html")
        with results.open("w") as file:
            file.writelines(json.dumps(result(number, rng, words, turns)) + "\n" for number in range(rollouts))
        with timed("Writing the report"):
            Run(results).write_report(page)
        print(f"Results: {results.stat().st_size / 1e6:.0f} MB. Report: {page.stat().st_size / 1e6:.0f} MB")
        browse(page, rollouts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=5)
    main(**vars(parser.parse_args()))
