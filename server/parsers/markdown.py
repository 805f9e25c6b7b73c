"""Tracks where a reply's prose stands, so that a marker that is only quoted stays text."""

import re

from nibble.server.parsers.scanner import Reading, Scanner, discard

_FENCE = "```"
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")


class Prose:
    """The Markdown context of the text since the last call, or the end of the reasoning."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pieces: list[str] = []  # of the current line
        self._has_text = False
        self._in_fence = False
        self._fence_quotes = False  # some models fence real calls, but then write nothing before

    def add(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            line, self._pieces = self._line + end, []
            if _is_fence(line):
                self._in_fence, self._fence_quotes = not self._in_fence, self._has_text
            self._has_text = self._has_text or bool(line.strip())
        self._pieces.append(rest)

    @property
    def _line(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    @property
    def mid_sentence(self) -> bool:
        line = self._line
        return bool(line.strip()) and line[-1] in " \t\"'(\u2018\u201c"

    @property
    def in_code_span(self) -> bool:
        line = self._line
        return "`" in line and not _is_fence(line) and "`" in _CODE_SPAN.sub("", line)

    def quotation(self, text: Scanner) -> Reading[str]:
        """If the next text is in a code span or block that is closed later, return its closer."""
        if self.in_code_span:
            ends = ("`", "\n\n")
        elif self._in_fence and self._fence_quotes and not _is_fence(self._line):
            ends = (f"\n{_FENCE}", "")
        else:
            return ""
        found = yield from text.ahead(text.until(ends, discard))
        self._in_fence = self._in_fence and bool(found)  # no need to search for its end again
        return found if found == ends[0] else ""


def _is_fence(line: str) -> bool:
    return line.lstrip().startswith(_FENCE) and "`" not in line.lstrip().lstrip("`")
