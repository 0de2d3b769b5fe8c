"""What a release's user docs show."""

import re
from pathlib import Path

FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class UserDocs:
    def __init__(self, release: Path):
        pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
        self._text = "\n\n".join(it.read_text() for it in pages if it.name != "development.md")
        self._examples = release / "examples"

    def spans(self, beside: str = "") -> list[str]:
        """The inline code of the passages that contain `beside`."""
        blocks = FENCE.sub("", self._text).split("\n\n")
        found = [it for block in blocks for it in passages(block) if beside in it]
        return [span for it in found for span in re.findall(r"`([^`]+)`", it)]

    def python_programs(self) -> list[str]:
        snippets = [code for language, code in FENCE.findall(self._text) if language == "python"]
        return snippets + [it.read_text() for it in sorted(self._examples.glob("*.py"))]


def passages(block: str) -> list[str]:
    """A paragraph or a list as a whole, and each row of a table together with its head."""
    head, *rows = block.strip().split("\n")
    return [head + row for row in rows] if head.startswith("|") else [block]


def words(texts: list[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(texts)))
