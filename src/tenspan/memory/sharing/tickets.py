"""The bytes of a handle: whom to ask, and for what.

Where the tensor lies comes from the exporter's answer, so no handle can reach outside its offer.
"""

import hashlib
import struct
from typing import NamedTuple

NAME_BYTES = 16
NO_GPU = bytes(16)

_MAGIC = b"tenspan\x01"  # ends in the version of the handle and of the exchange
_BODY = struct.Struct(f"{len(_MAGIC)}s{NAME_BYTES}s{NAME_BYTES}s{len(NO_GPU)}s")
_SIZE = _BODY.size + hashlib.sha256().digest_size
_REMEDY = "pass the bytes that tenspan.share returned, whole and unchanged"


class Ticket(NamedTuple):
    exporter: bytes
    offer: bytes
    gpu: bytes  # its UUID

    def to_bytes(self) -> bytes:
        body = _BODY.pack(_MAGIC, *self)
        return body + hashlib.sha256(body).digest()


def read_ticket(handle: object) -> Ticket:
    if not isinstance(handle, bytes | bytearray | memoryview):
        raise TypeError(f"a handle is bytes, not {type(handle).__name__}; {_REMEDY}")
    if (size := memoryview(handle).nbytes) != _SIZE:
        raise ValueError(f"this is not a handle: it has {size} bytes, not {_SIZE}; {_REMEDY}")
    ticket = Ticket(*_BODY.unpack_from(bytes(handle))[1:])
    if ticket.to_bytes() != bytes(handle):
        raise ValueError(f"this handle is damaged, or from another version of tenspan; {_REMEDY}")
    return ticket
