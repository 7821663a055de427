"""JSON from files. A name may not repeat in an object, as it would be unclear which one counts."""

import collections
import json
from typing import Any

from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import refuse_known_contents

MOST_JSON_BYTES = 100_000_000  # safetensors' limit on a header


class RepeatedNameError(ValueError):
    pass


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`."""
    if len(found := dict(pairs)) < len(pairs):
        name = collections.Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise RepeatedNameError(f"names {quoted(name)} twice")
    return found


def parse_object(file: OpenFile, raw: bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(raw, object_pairs_hook=without_repeats)
    except RepeatedNameError as error:
        raise file.bad(f"its {what} {error}") from None
    except (ValueError, RecursionError) as error:
        raise file.bad(f"its {what} is not JSON ({error}); {GET_IT_AGAIN}") from error
    if not isinstance(found, dict):
        raise file.bad(f"its {what} is not a JSON object")
    return found


def read_object(file: OpenFile, what: str) -> dict[str, Any]:
    """The object that is the whole file."""
    refuse_known_contents(file)
    if file.size > MOST_JSON_BYTES:
        raise file.bad(f"its {what} has {file.size} bytes, over the limit of {MOST_JSON_BYTES}")
    return parse_object(file, file.read(0, file.size), what)
