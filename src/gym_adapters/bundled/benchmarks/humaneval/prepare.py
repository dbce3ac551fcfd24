"""Turns HumanEval into rows. The data is from github.com/openai/human-eval (MIT licence)."""

import gzip
import hashlib
import zlib
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing, reporting
from gym_adapters.workspace.download import download
from gym_core import InputError, strict_json

URL = "https://raw.githubusercontent.com/openai/human-eval/master/data/HumanEval.jsonl.gz"
SHA256 = "1d49078ba3e2b196b9344535bef34a43021f038fad9561d6ee7c53450609a6a2"


def prepare(source: str | Path | None = None, output: Path = Path("benchmarks/humaneval/data/test.jsonl")) -> Path:
    """Write the rows to `output`. `source` is a copy of HumanEval.jsonl.gz or its URL, by default the public one."""
    origin = str(source or URL)
    try:
        packed = download(origin) if origin.startswith(("http://", "https://")) else Path(origin).read_bytes()
        lines = gzip.decompress(packed)
        rows = [row_for(strict_json.loads(line)) for line in lines.splitlines()]
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read {origin}: {error}. Give HumanEval.jsonl.gz as it is published.") from None
    if origin == URL and hashlib.sha256(lines).hexdigest() != SHA256:
        raise InputError(f"{URL} did not give the known file. Fetch it another way and pass it as --source.")
    with reporting(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as written:
        written.writelines(strict_json.dumps(row) + b"\n" for row in rows)
    return output


def row_for(problem: Any) -> dict[str, Any]:
    match problem:
        case {"task_id": str(name), "prompt": str(stub), "entry_point": str(function), "test": str(tests)}:
            return {"problem": name, "stub": stub, "function": function, "tests": tests}
    raise ValueError("a problem lacks one of task_id, prompt, entry_point and test")
