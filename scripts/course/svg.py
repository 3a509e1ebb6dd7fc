"""A small SVG canvas. Its output is deterministic, so a test can compare it with the committed pictures."""

from collections.abc import Iterable
from html import escape

# A picture has its own background, so it is legible even where the page's theme is not the browser's.
_STYLE = """
svg { --page: #fff; --ink: #1f2328; --line: #8c959f; --blue: #58a6ff; --orange: #f5a04a }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #f0f6fc; --line: #6e7681; --blue: #1f6feb; --orange: #b35a00 }
}
text { font: 14px system-ui, sans-serif; fill: var(--ink); dominant-baseline: central }
.code { font-family: ui-monospace, Menlo, Consolas, monospace }
.title { font-weight: 600 }
"""


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.elements = [f'<rect width="{width}" height="{height}" rx="8" style="fill: var(--page)"/>']

    def add_text(self, x: float, y: float, text: str, anchor: str = "middle", kind: str = "") -> None:
        attributes = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"' + (f' class="{kind}"' if kind else "")
        self.elements.append(f"<text {attributes}>{escape(text)}</text>")

    def add_cell(
        self, x: float, y: float, width: float, height: float, text: str = "", shade: float = 0
    ) -> None:
        """A box with centered text. `shade` is from -1 (orange) through 0 (empty) to 1 (blue)."""
        box = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" rx="2"'
        fill = f"fill: var(--{'orange' if shade < 0 else 'blue'}); fill-opacity: {abs(shade):.2f}"
        self.elements.append(f'<rect {box} style="{fill}; stroke: var(--line)"/>')
        if text:
            self.add_text(x + width / 2, y + height / 2, text, kind="code")

    def add_line(self, points: Iterable[tuple[float, float]], color: str = "line", width: int = 1) -> None:
        coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        style = f"fill: none; stroke: var(--{color}); stroke-width: {width}"
        self.elements.append(f'<polyline points="{coordinates}" style="{style}"/>')

    def add_dot(self, x: float, y: float) -> None:
        self.elements.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" style="fill: var(--ink)"/>')

    def render(self) -> str:
        size = f'width="{self.width}" height="{self.height}" viewBox="0 0 {self.width} {self.height}"'
        header = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
        return "\n".join([header, f"<style>{_STYLE}</style>", *self.elements, "</svg>\n"])
