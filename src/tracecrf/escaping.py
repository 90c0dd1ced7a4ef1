"""Keeps users' file and process names as text, wherever we write them."""


def printable(text: str) -> str:
    """Spells out control characters, which would otherwise drive a terminal or reorder a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spreadsheet_cell(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
