"""Each format gives the tasks that the same rows give as JSON Lines, or a message that names the cause."""

import gzip
import json
import math
import sys
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from pydantic import BaseModel, ConfigDict

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.evaluation.collection import Collection
from gym_adapters.rows import GeneratedRows, read_rows
from gym_adapters.storage.outputs import Outputs
from gym_core import InputError, RunChangedError, SetupError
from gym_core.manifest.prompts import Prompt
from support.command import in_order, read_jsonl, write_jsonl

pytestmark = pytest.mark.anyio


class Fields(BaseModel):
    code: str
    item_count: int
    price: float = 1.0
    hard: bool = False
    level: Literal[1, 2] = 1
    tags: list[str] = []
    due: datetime | None = None
    hint: str | None = "none given"


class Untyped(Resources):
    checkpoint_mode = "stateless"

    def verify(self, response):
        return {"reward": 1.0, "seen": self.task if isinstance(self.task, dict) else self.task.model_dump(mode="json")}


class Typed(Untyped):
    task: Fields


async def results_of(folder, rows, environment=Untyped, *, name="out", **arguments):
    """The model repeats all that it was sent."""
    engine = ScriptedEngine(lambda request: json.dumps([request.messages, request.params.get("tools")]))
    outputs = Outputs(folder / f"{name}.jsonl", "test")
    await Collection(environment=environment, engine=engine, input=rows, outputs=outputs, **arguments).run(print)
    return in_order(read_jsonl(outputs.results))


async def refusal_of(folder, rows, environment=Untyped, **arguments):
    with pytest.raises(InputError) as error:
        await results_of(folder, rows, environment, **arguments)
    return str(error.value)


def sent_in(result):
    return json.loads(result["response"]["output"][0]["content"][0]["text"])


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_parquet(folder, rows):
    names = dict.fromkeys(name for row in rows for name in row)
    parquet.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), folder / "rows.parquet")
    return folder / "rows.parquet"


CLEAN = [
    {"prompt": 'Say "é", then\nstop; now.', "code": "007", "item_count": 7, "price": 1.5, "hard": True, "tags": ["a"]},
    {"prompt": "  Indented.", "code": "12345678901234567890", "item_count": 2**60 + 1, "level": 2, "hint": "NA"},
]
HEADER = "prompt¦code¦item_count¦price¦hard¦level¦tags¦hint\n"
FIRST = '"Say ""é"", then\nstop; now."¦007¦007¦1.5¦TRUE¦¦"[""a""]"¦\n'
SECOND = '"  Indented."¦12345678901234567890¦1152921504606846977¦¦¦2.0¦¦NA\n'
TABLE = HEADER + FIRST + SECOND
CSV = TABLE.replace("¦", ",")
SAVED_FORMS = {
    "plain.csv": CSV,
    "semicolons.csv": TABLE.replace("¦", ";"),
    "tabs.tsv": TABLE.replace("¦", "\t"),
    "spaces.csv": TABLE.replace("¦", ", "),
    "WINDOWS.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode_text.csv": TABLE.replace("¦", "\t").encode("utf-16"),
    "hint_for_excel.csv": "sep=;\n" + TABLE.replace("¦", ";"),
    "title.csv": "Tasks; for May,,,\n\nDo not edit\n" + CSV,
    "empty_rows.csv": "\n,,\n" + CSV + ",,,,,,,\n \n",
    "empty_columns.csv": (HEADER[:-1] + "¦¦\n" + FIRST[:-2] + "\n" + SECOND[:-1] + "¦¦\n").replace("¦", ","),
    "ending_commas.csv": f"{HEADER}{FIRST[:-1]}¦\n{SECOND[:-1]}¦\n".replace("¦", ","),
    "pandas_index.csv": f"¦{HEADER}0¦{FIRST}1¦{SECOND}".replace("¦", ","),
    "headings.csv": CSV.replace("prompt,code,item_count", "Prompt, CODE ,Item Count"),
    "joined.csv": f"{HEADER}{FIRST}\ufeff{HEADER}{SECOND}".replace("¦", ","),
    "rows.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "rows.jsonl.gz": gzip.compress("\n".join(map(json.dumps, CLEAN)).encode("utf-16")),
    "rows.json.gz": gzip.compress(json.dumps(CLEAN).encode()),
}


async def test_every_saved_form_gives_the_results_of_json_lines(tmp_path):
    clean = await results_of(tmp_path, write_jsonl(tmp_path / "rows.jsonl", CLEAN), Typed)
    assert [result["seen"]["hint"] for result in clean] == ["none given", "NA"]
    files = [saved(tmp_path / name, content) for name, content in SAVED_FORMS.items()]
    for file in (*files, as_parquet(tmp_path, CLEAN)):
        assert await results_of(tmp_path, file, Typed, name=f"of_{file.name}") == clean, file.name


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("prompt,code,code\nGo.,1,2", "line 1: 2 columns are named 'code'"),
        ("prompt,,code\nGo.,1,2", "line 2: column 2 holds '1', but has no name"),
        ('prompt,code,item_count\n"a\nb",1,1\nGo, on,1,1', "line 4: column 4 holds '1'"),
        ("prompt,code,hint\nGo.,1,\nGo, on,1,", "line 3: it has 4 cells, and line 2 has 3"),
        ("prompt,code,item_count\nGo.,1,1\nSaved in May", "line 3: it has one cell, 'Saved in May'"),
        ('prompt,code,item_count\n"Go.,1,1\nOn.,2,2', "line 2: a quote is out of place"),
        (b"prompt,code\ncaf\xe9,1", "line 2: not valid UTF-8"),
        ("prompt,code,item_count\n", "has no rows"),
        ("prompt,code,item_count\n,1,1", "line 2: prompt: it is empty"),
        ("prompt,code,item_count\nGo.,,1", "line 2: code: missing"),
        ("question,code\nGo.,1", "The row has 'question', 'code'. Rename the field that holds the prompt"),
        ("prompt,code,item_count\nGo.,1,1.000", "item_count: '1.000' is not clearly a whole number"),
        ("prompt,code,item_count\nGo.,1,1.23457E+18", "'1.23457E+18' is not clearly a whole number"),
        ("prompt;code;item_count;price\nGo.;1;1;1,5", "price: '1,5' is no plain number"),
        ("prompt,code,item_count,price\nGo.,1,1,inf", "price: 'inf' is no plain number"),
        ("prompt,code,item_count,due\nGo.,1,1,45627", "due: '45627' is a spreadsheet's count of days"),
        ("prompt,code,item_count\nGo.,1,true", "item_count: Input should be a valid integer"),
        ("""prompt\n"[{'role': 'user', 'content': 'Go.'}]\"""", "looks like a list of messages, but is not JSON"),
        ("responses_create_params\n{'input': 'Go.'}", "line 2: responses_create_params: \"{'input'"),
        ('prompt\tcode\n"Hi, he said\t1\nGo.\t2\nHe is 6 ft 2"\t3', "would take in 2 more lines"),
        (b"PK\x03\x04\x14\x00", "is a workbook or a zip archive"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "a gzip file that is cut short or damaged"),
    ],
)
async def test_an_unclear_table_is_refused_with_its_cause(tmp_path, content, said):
    assert said in await refusal_of(tmp_path, saved(tmp_path / "rows.csv", content), Typed)


async def test_cells_stay_text_without_a_task_model_and_a_warning_says_so(tmp_path, caplog):
    request = '"{""input"": ""Go."", ""temperature"": 0.5}"'
    rows = saved(tmp_path / "rows.csv", f"responses_create_params,count,name,note\n{request},007,[1],\n")
    [result] = await results_of(tmp_path, rows)
    assert result["seen"] == {"count": "007", "name": "[1]"}
    assert result["responses_create_params"]["temperature"] == 0.5
    assert "gets count as text" in caplog.text


async def test_a_damaged_file_runs_none_of_its_rows(tmp_path):
    whole = gzip.compress("".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(99)).encode())
    table = as_parquet(tmp_path, CLEAN).read_bytes()
    for name, content, said in (
        ("cut.jsonl.gz", whole[:-4], "cut short or damaged"),
        ("wrong_sum.jsonl.gz", whole[:-8] + bytes(8), "cut short or damaged"),
        ("cut.parquet", table[:-20], "cannot be read as Parquet"),
        ("parquet.jsonl", table, "is a Parquet file. Give it a name that ends in .parquet"),
    ):
        assert said in await refusal_of(tmp_path, saved(tmp_path / name, content))
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([0.1], pa.float32()), 0.1),
        (pa.array([[math.nan, 1.5]]), [None, 1.5]),
        (pa.array([Decimal("12345678901234567890.10")]), "12345678901234567890.10"),
        (pa.array([Decimal(7)]), 7),
        (pa.array([{"day": date(2024, 1, 5)}]), {"day": "2024-01-05"}),
        (pa.array([datetime(2024, 1, 5, 6, tzinfo=UTC)]), "2024-01-05T06:00:00+00:00"),
        (pa.array([1001], pa.timestamp("ns")), "1970-01-01T00:00:00.000001"),
        (pa.array([timedelta(minutes=1)]), 60),
        (pa.array(["é".encode()]), "é"),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array([[(1, b"a")]], pa.map_(pa.int8(), pa.binary())), {"1": "a"}),
        (pa.array(['{"a": [1]}'], pa.json_()), {"a": [1]}),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), str(uuid.UUID(int=1))),
    ],
    ids=lambda each: str(getattr(each, "type", "")),
)
def test_parquet_values_become_those_of_json(tmp_path, column, value):
    parquet.write_table(pa.table({"x": pa.concat_arrays([column, pa.nulls(1, column.type)])}), tmp_path / "t.parquet")
    assert list(read_rows(tmp_path / "t.parquet")) == [(1, {"x": value}), (2, {"x": None})]


@pytest.mark.parametrize(
    ("value", "said"), [({"bytes": b"\x89PNG"}, "row 2: x: it holds bytes"), (math.inf, "row 2: x: it is infinite")]
)
async def test_a_parquet_value_that_json_lacks_is_named(tmp_path, value, said):
    assert said in await refusal_of(tmp_path, as_parquet(tmp_path, [{"prompt": "a"}, {"prompt": "b", "x": value}]))


async def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    rows = as_parquet(tmp_path, CLEAN)
    monkeypatch.delitem(sys.modules, "gym_adapters.rows.arrow", raising=False)
    for package, extra, given in (("pyarrow", "parquet", rows), ("datasets", "datasets", tmp_path)):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(SetupError, match=f"its `{extra}` extra"):
            await results_of(tmp_path, given)


async def test_a_template_is_not_filled_with_a_null(tmp_path):
    rows = as_parquet(tmp_path, [{"question": "Why?"}, {"question": None}])
    said = await refusal_of(tmp_path, rows, render=Prompt("prompt.yaml", {"user": "{question}"}).applied_to)
    assert said.startswith(f"{rows}, row 2: prompt.yaml needs the field 'question'")


async def test_parquets_padding_reaches_neither_the_model_nor_the_verifier(tmp_path):
    class Answer(BaseModel):
        unit: str | None

    class Wanted(BaseModel):
        arguments: dict[str, Any]
        answer: Answer
        best: int | None

    class Nullable(Untyped):
        task: Wanted

    def task(word, **message):
        properties = {word: {"type": "string"}}
        tool = {"type": "function", "function": {"name": word, "parameters": {"properties": properties}}}
        fields = {"arguments": {word: "x"}, "answer": {"unit": None}, "best": None}
        return {"messages": [{"role": "user", "content": "Go.", **message}], "tools": [tool], **fields}

    rows = [task("city", name="Ann"), task("unit")]
    clean = await results_of(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), Nullable)
    assert sent_in(clean[1])[1][0]["parameters"] == {"properties": {"unit": {"type": "string"}}}
    assert await results_of(tmp_path, as_parquet(tmp_path, rows), Nullable, name="padded") == clean


async def test_any_iterable_of_trainers_rows_can_be_submitted():
    class Strict(BaseModel):
        model_config = ConfigDict(extra="forbid")
        count: int
        reward_model: dict[str, str]

    class OfVerl(Untyped):
        task: Strict

    def rows():
        for count in np.arange(2):
            prompt = np.array([{"role": "user", "content": f"To {count}."}])  # As pandas gives a list.
            own = {"reward_model": {"ground_truth": "1"}, "extra_info": {"index": 5, "count": count, "other": None}}
            yield {"prompt": prompt, "data_source": "sums", **own}

    engine = ScriptedEngine(lambda request: request.messages[-1]["content"])
    async with Rollouts(OfVerl, engine, journal=None) as rollouts:
        outcomes = [(await rollouts.run(row)).outcomes[0] for row in rows()]
    assert [each.response.output_text for each in outcomes] == ["To 0.", "To 1."]
    assert outcomes[1].result["seen"] == {"count": 1, "reward_model": {"ground_truth": "1"}}


async def test_a_prompt_field_takes_the_place_of_a_template_and_binds_the_run(tmp_path):
    rows = saved(tmp_path / "rows.tsv", "A title\nQuestion\tother\nWhy?\tHow?\n")
    [result] = await results_of(tmp_path, rows, prompt_field="question", render=lambda row: 1 / 0)
    assert sent_in(result)[0] == [{"role": "user", "content": "Why?"}]
    with pytest.raises(RunChangedError, match="prompt field"):
        await results_of(tmp_path, rows, prompt_field="other")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Why?"}, {"questin": 7}, {"questin": None}])
    said = await refusal_of(tmp_path, rows, prompt_field="questin")
    assert "line 1: questin: missing" in said and "Did you mean 'question'?" in said
    assert "line 2: questin: must be a string" in said and "line 3: questin: it is empty" in said


async def test_a_shuffle_is_seeded_comes_before_the_limit_and_can_grow(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Go.", "number": n} for n in range(200)])

    async def numbers(name="out", *, shuffle=True, limit=4, **options):
        results = await results_of(tmp_path, rows, name=name, shuffle=shuffle, limit=limit, options=options)
        assert all(result["_ng_task_index"] == result["number"] for result in results)
        return [result["number"] for result in results]

    first = await numbers()
    assert first == [54, 57, 63, 107], "a run that was begun with this order could not go on"
    assert set(first) < set(grown := await numbers(limit=6)) and len(grown) == 6
    assert await numbers("other", seed=1) != first
    with pytest.raises(InputError, match="already reached 6"):
        await numbers()
    with pytest.raises(RunChangedError, match="shuffle"):
        await numbers(shuffle=False, limit=6)
    assert await numbers(shuffle=False, limit=6, allow_changes=True) == list(range(6))


async def test_a_shuffle_without_a_limit_runs_each_row_once(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Go.", "number": n} for n in range(9)])
    await results_of(tmp_path, rows, shuffle=True, options={"concurrency": 1})
    order = [result["number"] for result in read_jsonl(tmp_path / "out.jsonl")]
    assert order != sorted(order) == list(range(9))


async def test_an_endless_source_runs_up_to_the_limit_and_can_grow(tmp_path):
    def problems(name="problems"):
        return GeneratedRows(name, lambda number: {"prompt": "Go.", "problem": number})

    assert len(await results_of(tmp_path, problems(), limit=2)) == 2
    assert [result["problem"] for result in await results_of(tmp_path, problems(), limit=3)] == [0, 1, 2]
    with pytest.raises(RunChangedError, match="input"):
        await results_of(tmp_path, problems("others"), limit=3)
    assert "Say how many to run with --limit" in await refusal_of(tmp_path, problems())
    assert "cannot be shuffled" in await refusal_of(tmp_path, problems(), limit=3, shuffle=True)
