"""Reading a server's JSON, in which any field may be missing or of the wrong type."""

import math
from typing import Any

from tenspan.testing.servers.errors import ServerError

_LARGEST_ID = 2**31 - 1


class Field:
    """A value, and its place in the reply. A missing one is like a null, and is false.

    Errors name the place and never the value, so they carry none of the server's text.
    """

    __slots__ = ("_place", "curl", "value")

    def __init__(self, value: Any, curl: str, place: str = "") -> None:
        self.value, self.curl, self._place = value, curl, place

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str | int) -> "Field":
        if isinstance(name, str):
            found = self.value.get(name) if isinstance(self.value, dict) else None
            return Field(found, self.curl, f"{self._place}.{name}")
        has_it = isinstance(self.value, list) and name < len(self.value)
        return Field(self.value[name] if has_it else None, self.curl, f"{self._place}[{name}]")

    def malformed(self, problem: str) -> ServerError:
        place = self._place.lstrip(".") or "it"
        return ServerError(f"the server's reply is malformed: {place} {problem}", self.curl)

    def _as(self, kinds: tuple[type, ...], name: str) -> Any:
        if type(self.value) not in kinds:
            raise self.malformed(f"is not {name}" if self else "is missing")
        return self.value

    def items(self) -> list["Field"]:
        return [self[index] for index in range(len(self._as((list,), "a list")))]

    def optional_items(self) -> list["Field"]:
        return self.items() if self else []

    def pairs(self) -> list[tuple[str, "Field"]]:
        found = self._as((dict,), "an object").items()
        return [(name, Field(value, self.curl, f"{self._place}[...]")) for name, value in found]

    def text(self) -> str:
        # JSON can spell half of a surrogate pair, which no file or tokenizer would take.
        return str(self._as((str,), "a string")).encode("utf-8", "replace").decode()

    def optional_text(self) -> str:
        return self.text() if self else ""

    def count(self) -> int:
        """A token id, or a number of tokens."""
        if not 0 <= self._as((int,), "an integer") <= _LARGEST_ID:
            raise self.malformed("is out of range")
        return int(self.value)

    def optional_count(self) -> int | None:
        return self.count() if self else None

    def size(self) -> int | None:
        """A limit that a server states. Some write 0, -1 or a huge number for none."""
        return self.value if type(self.value) is int and 0 < self.value < _LARGEST_ID else None

    def ids(self) -> list[int]:
        return [item.count() for item in self.items()]

    def log_prob(self) -> float:
        """Most JSON writers turn a NaN into a null."""
        try:
            return float(self._as((float, int), "a number")) if self else math.nan
        except OverflowError:
            raise self.malformed("is out of range") from None
