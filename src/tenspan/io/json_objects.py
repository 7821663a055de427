"""JSON from files. A name may not repeat in an object, as it would be unclear which one counts."""

import json
from typing import Any

from tenspan.io.header_checks import RepeatedNameError, without_repeats
from tenspan.io.opened import GET_IT_AGAIN, OpenFile, quoted
from tenspan.io.recognise import refuse_known_contents

MAX_JSON_BYTES = 100_000_000  # safetensors' limit on a header


def parse_object(file: OpenFile, raw: bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(raw, object_pairs_hook=without_repeats)
    except RepeatedNameError as error:
        raise file.bad(f"its {what} names {quoted(error.args[0])} twice") from None
    except (ValueError, RecursionError) as error:
        raise file.bad(f"its {what} is not JSON ({error}); {GET_IT_AGAIN}") from error
    if not isinstance(found, dict):
        raise file.bad(f"its {what} is not a JSON object")
    return found


def read_object(file: OpenFile, what: str) -> dict[str, Any]:
    """The object that is the whole file."""
    refuse_known_contents(file)
    if file.size > MAX_JSON_BYTES:
        raise file.bad(f"its {what} has {file.size} bytes, over the limit of {MAX_JSON_BYTES}")
    return parse_object(file, file.read(0, file.size), what)
