import json

import pytest

from gym_adapters.rows import check_rows, read_rows
from gym_core import InputError

ROWS = [{"text": "a\u2028b\x85c\x0c 😀 \ufeff", "big": 10**30}, {"text": "é"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", "\n\ufeff"),
        "\n" + LINES.replace("\n", " \n\n"),
        LINES.rstrip("\n"),
        json.dumps(ROWS),
        "\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    ],
)
def test_rows_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert [row for _, row in read_rows(tmp_path / "rows")] == ROWS


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "has no rows"),
        (b"{}\n\n{'a': 1}", "line 3: not valid JSON"),
        (b'{}\n{"a": NaN}', "line 2: not valid JSON (NaN"),
        (b'{}\n{"a": "caf\xe9"}', "line 2: not valid UTF-8"),
        (b'[\n{},\n{"a": }\n]', "line 3: not valid JSON"),
        (b'[\n{},\n{"a": NaN}\n]', "rows: not valid JSON (NaN"),
        (b"[\n{},\n{}", "not valid JSON"),
        (b"```json\n{}\n```", "line 1: not valid JSON (Expecting value at column 1, near '```json')"),
        (b"[\n{},\n]", "near '[\\n{},\\n]'"),
        (b"[{}]\n[{}]", "line 2: not valid JSON (Extra data"),
        (b'{\n  "a": 1\n}\n', "one JSON object on each line"),
        (b'{"a":' * 500 + b"1" + b"}" * 500, "200 levels"),
        (b"[" * 100_000, "not valid JSON"),
    ],
)
def test_unreadable_file_is_named_by_line(tmp_path, content, said):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError) as error:
        check_rows(tmp_path / "rows", lambda row: None)
    assert said in str(error.value)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_fault_in_an_array_is_named_by_its_row(tmp_path, indent):
    def check(row):
        if row["a"] == "bad":
            raise InputError("It is bad.")

    (tmp_path / "rows").write_text("\n" + json.dumps([{"a": "good"}, {"a": "bad"}], indent=indent))
    with pytest.raises(InputError, match="rows, row 2: It is bad"):
        check_rows(tmp_path / "rows", check)


def test_line_limit_can_be_set(tmp_path, monkeypatch):
    (tmp_path / "rows").write_text("{}\n" + json.dumps({"text": "x" * 2**20}))
    assert check_rows(tmp_path / "rows", lambda row: None) == 2
    for setting, said in (("1", "line 2: over the limit of 1 MiB"), ("lots", "whole number of MiB")):
        monkeypatch.setenv("GYM_MAX_MIB", setting)
        with pytest.raises(InputError, match=said):
            check_rows(tmp_path / "rows", lambda row: None)
