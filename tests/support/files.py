from pathlib import Path

METADATA = ["--author", "Ada", "--license", "mit", "--domain", "math", "--description", "Todo list sums."]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
