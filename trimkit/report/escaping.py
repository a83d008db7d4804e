"""Escapes user-supplied text for a terminal or a spreadsheet."""

import re

_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def escape_unprintable(text: str) -> str:
    """Escape control characters, which a terminal would interpret and a font cannot render."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_csv_formula(text: str) -> str:
    """Quote text that a spreadsheet would evaluate, except a signed number such as the class -1."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text[:1].isspace()
    return f"'{text}" if is_formula and not _SIGNED_NUMBER.fullmatch(text) else text
