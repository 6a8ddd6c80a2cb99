"""Tables of results, for the terminal and for the manual."""

import re

import msgspec


class Table(msgspec.Struct, frozen=True):
    name: str  # of its marker in docs/performance.md
    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self):
        widths = [max(map(len, column)) for column in zip(self.columns, *self.rows, strict=True)]
        lines = [self.columns, ["-" * width for width in widths], *self.rows]
        return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def ms(seconds):
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


def size(num_bytes):
    return f"{num_bytes / 1e3:,.1f} kB" if abs(num_bytes) < 1e6 else f"{num_bytes / 1e6:,.1f} MB"


def verdict(is_met):
    return "met" if is_met else "**missed**"


def fill(page, name, text):
    """Replaces what stands between `<!-- name -->` and `<!-- /name -->`."""
    page, count = re.subn(
        rf"(<!-- {name} -->).*?(<!-- /{name} -->)", lambda m: f"{m[1]}\n{text}\n{m[2]}", page, flags=re.S
    )
    if count != 1:
        raise ValueError(f"the page has {count} places for {name}")
    return page
