"""What the report and `gym eval show` make of a run's lines. tests/peers opens the page in a browser."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_adapters.pages import read_page
from gym_core import InputError, ModelReply, Response, items
from gym_core.rollout.failure_groups import FailureGroups
from gym_core.rollout.metrics import Tally
from gym_core.seeing import charts, table
from gym_core.seeing.comparison import Scores
from gym_core.seeing.report import RunReport
from gym_core.seeing.rollout_view import view_of
from gym_core.seeing.search import Search
from gym_core.seeing.terminal import text_of
from gym_core.seeing.timeline import Note, ProcessHistory

PIXEL = "data:image/png;base64,AAAA"


def view(output=(), request=None, turns=None, **fields):
    response = {"output": list(output), "_gym_turns": turns}
    line = {"responses_create_params": request or {"input": "Go."}, "response": response, "reward": 1} | fields
    return view_of(line, "0-0", 0, 0)


def said_in(seen):
    return [(entry.turn, entry.label, *entry.parts) for entry in seen.entries.listed]


def reply(name, *output):
    return Response.of(ModelReply(output=output), name * 32)


@pytest.mark.parametrize(
    ("one", "other", "shown"),
    [
        ("took 1.5 s for 1,200 rows", "took 30 s for 1,200 rows", "took … s for 1,200 rows"),
        ("No answer from http://10.0.0.1:80/v1.", "No answer from https://b/v1.", "No answer from …."),
        ("<Job at 0x7f3a> on node12", "<Job at 0x55be> on node7", "<Job at …> on node…"),
        ("lost call_ab12cd34ef56ab", "lost call_ffffffff1fffff", "lost …"),
        ("id deadbeef-0000-4000-8000-00000000abcd", "id 1eadbeef-aaaa-4000-8000-00000000abcd", "id …"),
        ("no /tmp/run_a/out.txt", "no /tmp/other/out.txt", "no …"),
        ("KeyError: 'a' (app.py, line 3)", "KeyError: 'b c' (app.py, line 3)", "KeyError: … (app.py, line 3)"),
        ("KeyError: 'a' (app.py, line 3)", "KeyError: 'a' (app.py, line 4)", None),
        ("raised KeyError", "raised TimeoutError", None),
        ("raised Base64DecodeError", "raised Base32DecodeError", None),
        ("It answered with status 429.", "It answered with status 500.", None),
        ("{'error': 'full'}", "{'error': 'gone'}", None),
    ],
)
def test_failures_are_grouped_by_their_message_without_its_details(one, other, shown):
    groups = FailureGroups()
    for message in (one, other, other):
        groups.add("model_error", message)
    groups.add("agent_error", one)
    found = [(each.count, each.message) for each in groups.largest_first() if each.kind == "model_error"]
    assert found == ([(3, shown)] if shown else [(2, other), (1, one)])


def test_messages_that_all_differ_make_a_limited_number_of_groups():
    groups = FailureGroups()
    for length in range(1003):
        groups.add("agent_error", "x" * length)
    largest = groups.largest_first()[0]
    assert (largest.count, largest.message, groups.total) == (3, "(other messages)", 1003)


def test_each_item_says_what_it_is():
    images = [{"type": "input_image", "image_url": url} for url in (PIXEL, "https://example.test/a.png", PIXEL + '"')]
    request = {"instructions": "Be brief.", "input": [{"role": "user", "content": images}]}
    calls = [items.function_call("ls", "{}", "a"), items.function_call("sh", {"script": "a\nb", "n": 1}, "b")]
    outputs = [items.function_call_output(call_id, call_id) for call_id in "bac"]
    secret = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    said = said_in(view([items.reasoning("Hm."), *calls, *outputs, secret, {"type": "web_search_call"}], request))

    assert said[0] == (None, "instructions", "Be brief.")
    assert [getattr(part, "url", None) for part in said[1][2:]] == [PIXEL, None, None]
    assert said[2:] == [
        (0, "reasoning", "Hm."),
        (0, "calls ls", "{}"),
        (0, "calls sh", "script:\na\nb", "n: 1"),
        (0, "output of sh", "b"),
        (0, "output of ls", "a"),
        (0, "output of a tool", "c"),
        (1, "reasoning", "[encrypted by the provider]"),
        (1, "web_search_call", '{"type":"web_search_call"}'),
    ]


def test_the_task_s_fields_and_the_verifier_s_stand_apart():
    seen = view(level=2, answer="new", why="close", _gym_verifier_fields=["why"], _gym_task_fields={"answer": "old"})
    fields = {section.title: section.fields for section in seen.sections}
    assert (fields["Task"], fields["Verifier"]) == ({"level": "2", "answer": "old"}, {"answer": "new", "why": "close"})


def test_a_turn_gets_its_own_seat_and_reward_even_if_the_agent_dropped_another():
    replies = [reply(name, items.reasoning("Hm."), items.assistant_message(name)) for name in "abc"]
    turns = [{"id": each["id"], "seat": f"p{at}", "reward": at} for at, each in enumerate(replies)]
    seen = view(replies[0].output + replies[2].output, turns=turns, _gym_fork={"rollout_id": "3-0", "turn": 1})

    assert seen.to_json()["turns"] == [["from the parent", "seat p0", "turn reward 0"], ["seat p2", "turn reward 2"]]
    assert "model call 1: seat p1, turn reward 1, not in the transcript" in text_of(seen)


def test_turns_with_a_provider_s_ids_are_matched_by_their_order():
    thought, answer = items.reasoning("Hm.") | {"id": "rs_" + "a" * 32}, items.assistant_message("x") | {"id": "msg_b"}
    seen = view([thought, answer, items.user_message("y"), answer], turns=[{"id": "1", "seat": "a"}, {"id": "2"}])
    assert seen.to_json()["turns"] == [["seat a"], []]


def test_an_answer_that_the_agent_made_gets_no_tokens_of_a_row():
    search, indices = Search("0-0"), {"_ng_task_index": 0, "_ng_rollout_index": 0}
    search.add_result(indices | {"reward": 1, "response": {"output": [items.assistant_message("Mine.")]}})
    for branch in range(2):
        tokens = {"token_mask": [1], "weight_version_spans": [], "calls": [{"id": "a", "start": 0, "end": 1}]}
        search.add_training_row(indices | tokens | {"branch": branch})
    shown = search.found().to_json()
    assert (len(shown["training_rows"]), shown["turns"]) == (2, [[]])


def test_an_output_with_a_list_for_each_step_is_shown_once():
    first = [items.user_message("Go."), items.assistant_message("One.")]
    seen = view([first, [*first, items.user_message("More.")]], {"input": []})
    assert said_in(seen) == [(None, "user", "Go."), (0, "assistant", "One."), (0, "user", "More.")]


def test_a_failure_is_no_score_even_with_a_reward_and_nor_is_a_result_without_one():
    report = RunReport()
    report.add_result({"reward": 1, "response": {}})
    report.add_result({"reward": 0, "response": {}, "_ng_failure_class": "timeout"})
    report.add_result({"response": {"output": []}})
    page = b"".join(report.page(read_page("report"), "run", [])).decode()
    figures = re.findall(r"<b>([^<]*)</b><small>(mean|scored|failed|without)", page)
    assert figures == [("1.000", "mean"), ("1", "scored"), ("1", "failed"), ("1", "without")]


def test_a_histogram_puts_each_reward_where_it_is_on_the_axis():
    def middles(values):
        bars = re.findall(r'x="([\d.]+)%" width="([\d.]+)%"', charts.histogram("Reward", values))
        return [float(left) + float(width) / 2 for left, width in bars]

    low, near, high = middles([0, 0.1, 1, 1])
    assert (near - low) / (high - low) == pytest.approx(0.1, abs=0.001)
    low, near, high = middles([0, 0.001, 0.25, 1])  # The first two share a bin.
    assert (near - low) / (high - low) == pytest.approx(0.25, abs=0.001)


def test_a_process_that_is_drawn_wider_than_it_ran_keeps_its_height():
    counts = {"total": 4, "finished": 4, "failed": 0, "running": 0, "reused_turns": 0}
    notes = [Note(event="start", time=0, **counts), Note(event="end", time=0.001, **counts)]
    points = re.search('points="(.*?)"', charts.timeline([ProcessHistory(notes, "ended")]))[1].split()
    assert points[-2] == f"100.00,{points[1].partition(',')[2]}"


KEYS = """type role content output text name call_id id arguments summary image_url input tools usage metadata written
_gym_files _gym_turns seat reward turn rollout_id output_tokens ng_termination_reason tool_calls
incomplete_details reason"""
NAMES = st.sampled_from(KEYS.split())
WORDS = st.sampled_from(
    ["message", "assistant", "tool", "reasoning", "function_call", "function_call_output", "\ud83d"]
)
VALUES = st.recursive(
    st.none() | st.sampled_from([0, 1, True, -2.5, 1e-320, 1e300, 10**400]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)
OBJECTS = st.dictionaries(NAMES, VALUES | st.lists(st.dictionaries(NAMES, VALUES, max_size=3), max_size=2), max_size=3)
STAMPS = st.sampled_from(["_gym_fork", "_gym_task", "_gym_task_fields", "_gym_verifier_fields", "_ng_failure_class"])


@settings(max_examples=40)
@given(OBJECTS, OBJECTS, VALUES, st.dictionaries(STAMPS, VALUES, max_size=2))
def test_a_line_of_any_shape_is_shown_or_refused_by_name(request, response, reward, stamps):
    line = {"responses_create_params": request, "response": response, "reward": reward} | stamps
    report = RunReport()
    try:
        report.add_result(line)
    except InputError:
        assert not response
        return
    report.add_result({"reward": 0})
    assert b"".join(report.page(read_page("report"), "run", []))
    assert text_of(view_of(line, "0-0", 0, 0)).startswith("Rollout 0-0: ")
    scores = Scores()
    scores.add(line)
    status = view_of(line, "0-0", 0, 0).status
    assert (table.row_of_result(line)["status"], scores.failed) == (status, status == "failed")


def test_a_breakdown_leaves_out_what_the_mean_does():
    report = RunReport(None, tally := Tally(by=["level"]))
    for reward in (1, None):
        report.add_result({"level": "easy", "reward": reward, "response": {"output": []}})
    [easy] = tally.summary().by[0].slices
    assert (easy.scored, easy.left_out) == (1, 1)
