"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "gpucast/pretrained/README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"\d[\d,]*\.?\d*")


def blocks(text, *languages):
    return [block for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text) if language in languages]


def numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def commands_of(page):
    """For each block, its commands with the output that is shown for each, or None."""
    text = page.read_text()
    for block in blocks(text, "console"):
        yield [tuple(part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", block)[1:]]
    for block in blocks(text, "", "sh", "bash", "shell"):
        yield [(re.sub(r"\s+#.*", "", line), None) for line in block.splitlines() if line.strip()]
