"""An exported table in LibreOffice Calc, which is `soffice` on the path."""

import csv
import subprocess

from support.command import write_jsonl
from support.tables import CHANGED_BY_SPREADSHEETS, LEFT_BY_SPREADSHEETS, result

# Commas, double quotes, UTF-8, from line 1, US English. Quoted cells may be numbers, and dates are detected.
AS_EXCEL_READS = "CSV:44,34,76,1,,1033,false,true"


def through_calc(path):
    """The column `value` as Calc shows it."""
    profile = f"-env:UserInstallation={(path.parent / 'profile').as_uri()}"
    saving = ["--convert-to", "csv:Text - txt - csv (StarCalc):44,34,76", "--outdir", path.parent / "shown"]
    subprocess.run(["soffice", profile, "--headless", f"--infilter={AS_EXCEL_READS}", *saving, path], check=True)
    with (path.parent / "shown" / path.name).open(encoding="utf-8-sig", newline="") as file:
        return [row["value"] for row in csv.DictReader(file)]


def test_text_stays_text(gym):
    texts = [*CHANGED_BY_SPREADSHEETS, *LEFT_BY_SPREADSHEETS]
    write_jsonl(gym.folder / "out.jsonl", [result(index, value=text) for index, text in enumerate(texts)])
    gym("eval", "export", "out.jsonl", "--to", "table.csv")
    assert [cell.removeprefix("'") for cell in through_calc(gym.folder / "table.csv")] == texts

    (gym.folder / "unguarded.csv").write_text('value\n"=1+1"\n"007"\n')
    assert through_calc(gym.folder / "unguarded.csv")[1] == "7"
