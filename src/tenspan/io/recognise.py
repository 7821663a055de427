"""Telling what a file is from its first bytes."""

import re

from tenspan.io.opened import GET_IT_AGAIN, OpenFile

NPY_MAGIC = b"\x93NUMPY"
NAME_THE_TYPE = "name its type with dtype= (--dtype on the command line)"
NEVER_UNPICKLED = "tenspan never unpickles, as that can run code; save the tensors as .safetensors"

_LFS = b"version https://git-lfs.github.com/spec/"
_OLD_TORCH = b"\x80\x02\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# A dump of token ids can begin like a length and a brace, but a zero byte follows.
_JSON_OBJECT = re.compile(rb'\s*\{\s*["}](?!\0)')
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF\r\n": "an HDF5 file",
    b"<!doctype html": "a web page, such as a failed download leaves",
    b"<html": "a web page, such as a failed download leaves",
    b"\x1f\x8b\x08": "compressed with gzip",
}


def format_of(file: OpenFile) -> str | None:
    """The suffix of the format that the contents have, if `load` reads it."""
    head = file.read(0, 256)
    if head.startswith(NPY_MAGIC):
        return ".npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return ".npz"
    if _JSON_OBJECT.match(head, 8):
        last = 7 + int.from_bytes(head[:8], "little")
        if file.read(last, 1) in (b"}", b" ", b"\n", b"\r", b"\t"):
            return ".safetensors"
    return None


def refuse_known_contents(file: OpenFile) -> None:
    """Raises for what is often found in place of tensors. Raw numbers hardly ever look so."""
    if file.size == 0:
        raise file.bad(f"it is empty; {GET_IT_AGAIN}")
    head = file.read(0, len(_LFS))
    if head == _LFS:
        raise file.bad("it is a Git LFS pointer, not the data; run `git lfs pull`")
    has_protocol = head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
    if head.startswith(_OLD_TORCH) or (has_protocol and file.read(file.size - 1, 1) == b"."):
        raise file.bad(f"it is a pickle: {NEVER_UNPICKLED}")
    for magic, description in _OTHER_FORMATS.items():
        if head.lower().startswith(magic.lower()):
            raise file.bad(f"it is {description}; tenspan reads .npy, .npz and .safetensors")
