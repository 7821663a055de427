"""The server's key, and keeping it out of everything that is shown or saved."""

import html
import json
import os
import re
from urllib.parse import quote

from tenspan.testing.text import printable

VARIABLE = "TENSPAN_API_KEY"

_LONGEST_QUOTE = 300


class Key:
    def __init__(self) -> None:
        self._key = os.environ.get(VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError(
                f"{VARIABLE} has a character that no HTTP header can hold: set it anew"
            )
        key, in_json = self._key, json.dumps(self._key)[1:-1]
        # A server that echoes the key may escape it first.
        forms = {key, in_json, in_json.replace("/", r"\/"), html.escape(key), repr(key)[1:-1]}
        forms |= {quote(key), quote(key, safe="")}
        self._forms = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))

    def __bool__(self) -> bool:
        return bool(self._key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self else {}

    def split(self, text: str) -> list[str]:
        """The parts of `text` between the places where it has the key."""
        return self._forms.split(text) if self else [text]

    def hidden_in(self, text: str) -> str:
        return f"${VARIABLE}".join(self.split(text))

    def quoted(self, text: str) -> str:
        """A server's words for a message. Cutting them first could leave half of the key."""
        line = " ".join(self.hidden_in(text).split())
        return printable(line[:_LONGEST_QUOTE]) + ("..." if len(line) > _LONGEST_QUOTE else "")
