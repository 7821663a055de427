"""The bytes of a share handle. They are only decoded: attaching would contact what they name."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from tenspan.memory.sharing.tickets import NO_GPU, Ticket, read_ticket

_DIGEST_BYTES = hashlib.sha256().digest_size


def seeds() -> Iterator[bytes]:
    for gpu in (NO_GPU, b"g" * 16):
        yield Ticket(b"e" * 16, b"o" * 16, gpu).to_bytes()


def check(data: bytes, folder: Path) -> bool:
    body = data[:-_DIGEST_BYTES]
    sealed = body + hashlib.sha256(body).digest()  # no change of bytes would find this
    is_sound = len(body) == 56 and body.startswith(b"tenspan\x01")
    fields = (body[8:24], body[24:40], body[40:]) if is_sound else None
    assert _decoded(sealed) == _decoded(memoryview(sealed[::-1])[::-1]) == fields
    assert _decoded(data) == _decoded(bytearray(data)) == (fields if data == sealed else None)
    return is_sound and data == sealed


def _decoded(handle: object) -> Ticket | None:
    try:
        return read_ticket(handle)
    except ValueError as error:
        message = str(error)
    assert "tenspan.share" in message, message
    return None
