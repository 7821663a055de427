"""Recognising what users often have in place of a file of tensors, to say so in the error."""

from tenspan.io.opened import GET_IT_AGAIN, OpenFile

NAME_THE_TYPE = "name its type with dtype= (--dtype on the command line)"
NEVER_UNPICKLED = "unpickling it could run code; save the tensors as .safetensors"
ALLOW_PICKLE = (
    "if you trust its source, pass allow_pickle=True (--allow-pickle on the command line)"
)
OLD_TORCH = b"\x80\x02\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_LFS = b"version https://git-lfs.github.com/spec/"
_CONVERT = "which tenspan does not read; save its tensors as .safetensors"
_WEB_PAGE = f"a web page, such as a failed download leaves; {GET_IT_AGAIN}"
_OTHER_FORMATS = {
    b"\x89HDF\r\n": f"an HDF5 file, {_CONVERT}",
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
}


def refuse_known_contents(file: OpenFile) -> None:
    """Raises if it knows the file for something else. Raw numbers hardly ever look like these."""
    if file.size == 0:
        raise file.bad(f"it is empty; {GET_IT_AGAIN}")
    head = file.read(0, len(_LFS))
    if head == _LFS:
        raise file.bad("it is a Git LFS pointer, not the data; run `git lfs pull`")
    if head.startswith(OLD_TORCH):
        raise file.bad(f"it is a pickle from torch.save: {ALLOW_PICKLE}")
    has_protocol = head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
    if has_protocol and file.read(file.size - 1, 1) == b".":
        raise file.bad(f"it is a pickle: {NEVER_UNPICKLED}")
    for magic, description in _OTHER_FORMATS.items():
        if head.lower().startswith(magic.lower()):
            raise file.bad(f"it is {description}")
