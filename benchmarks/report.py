"""Tables of results, for the terminal and for the manual."""

import re

import msgspec

from tests.support.paths import ROOT

DOCS = ROOT / "docs"


class Table(msgspec.Struct, frozen=True):
    name: str  # of its marker in docs/performance*.md
    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self):
        """Without the columns that no row fills."""
        kept = [column for column in zip(self.columns, *self.rows, strict=True) if any(column[1:]) or not self.rows]
        widths, (head, *rows) = [max(map(len, column)) for column in kept], zip(*kept, strict=True)
        lines = [head, ["-" * width for width in widths], *rows]
        return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def ms(seconds):
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


def size(num_bytes):
    return f"{num_bytes / 1e3:,.1f} kB" if abs(num_bytes) < 1e6 else f"{num_bytes / 1e6:,.1f} MB"


def verdict(is_met):
    return "met" if is_met else "**missed**"


def page_with(name):
    """The page of the manual that has a place for this table."""
    (page,) = (page for page in DOCS.glob("performance*.md") if f"<!-- {name} -->" in page.read_text())
    return page


def fill(page, name, text):
    """Replaces what stands between `<!-- name -->` and `<!-- /name -->`."""
    page, count = re.subn(
        rf"(<!-- {name} -->).*?(<!-- /{name} -->)", lambda m: f"{m[1]}\n{text}\n{m[2]}", page, flags=re.S
    )
    if count != 1:
        raise ValueError(f"the page has {count} places for {name}")
    return page
