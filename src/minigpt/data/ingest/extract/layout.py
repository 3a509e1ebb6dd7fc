"""The plain-text layout of paragraphs, lines and table cells, which HTML and DOCX share."""

# In ascending order of precedence.
SEPARATORS = NONE, SPACE, CELL, LINE, PARAGRAPH = "", " ", "\t", "\n", "\n\n"


class TextBuilder:
    """Concatenates text. Of consecutive separators, only the one of highest precedence is written."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._separator = NONE

    def add_separator(self, separator: str) -> None:
        self._separator = max(self._separator, separator, key=SEPARATORS.index)

    def add_line_break(self) -> None:
        """Two consecutive line breaks end a paragraph."""
        self.add_separator(PARAGRAPH if self._separator == LINE else LINE)

    def add_text(self, text: str | None) -> None:
        if text:
            self._parts += (self._separator if self._parts else NONE, text)
            self._separator = NONE

    def get_text(self) -> str:
        return "".join(self._parts).replace("\N{SOFT HYPHEN}", "")
