"""Makes text from another process safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` with control characters written out as escapes, so that it cannot drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text.expandtabs(4))
