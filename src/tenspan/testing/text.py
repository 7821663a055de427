"""Showing text that came from a file."""


def printable(text: str) -> str:
    """`text` with control, bidirectional and other invisible characters written as escapes.

    A terminal would obey them, and a reader could not tell two names apart by them.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
