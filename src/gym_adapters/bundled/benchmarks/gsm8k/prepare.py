"""Turns the GSM8K test split into rows. The data is from github.com/openai/grade-school-math (MIT licence)."""

import hashlib
import re
import tempfile
from pathlib import Path
from typing import Any

from gym_adapters.rows import check_rows
from gym_adapters.storage.files import replacing, reporting
from gym_adapters.workspace.download import download
from gym_core import InputError, strict_json

URL = "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d/grade_school_math/data/test.jsonl"
SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"


def prepare(source: str | Path | None = None, output: Path = Path("benchmarks/gsm8k/data/test.jsonl")) -> Path:
    """Write the rows to `output`. `source` is a local file or a URL, and by default the public file."""
    origin = str(source or URL)
    rows: list[bytes] = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(origin)
        if origin.startswith(("http://", "https://")):
            content = download(origin)
            if origin == URL and hashlib.sha256(content).hexdigest() != SHA256:
                raise InputError(f"{URL} did not give the known file. Fetch it another way and pass it as --source.")
            file = Path(folder, "download.jsonl")
            file.write_bytes(content)
        check_rows(file, lambda problem: rows.append(strict_json.dumps(row_for(problem)) + b"\n"))
    with reporting(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as written:
        written.writelines(rows)
    return output


def row_for(problem: Any) -> dict[str, Any]:
    match problem:
        case {"question": str(question), "answer": str(answer)} if final := re.search(
            r"####\s*(-?[\d,.]+)\s*$", answer
        ):
            return {"question": question, "expected_answer": final[1].replace(",", "")}
    raise InputError("expected a 'question', and an 'answer' that ends in '#### NUMBER'.")
