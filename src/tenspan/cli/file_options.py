"""The options of the commands that read tensor files."""

import re
from typing import Annotated

import typer

DType = Annotated[str | None, typer.Option(help="The type of bytes that a file leaves untyped.")]
Shape = Annotated[str | None, typer.Option(help="A raw dump's shape, such as 8,-1,64.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


def parse_shape(text: str | None) -> list[int] | None:
    if text is None:
        return None
    lengths = re.split(r"[,x\s]+", text.strip("()[], "))
    if not all(re.fullmatch(r"\d+|-1", length) for length in lengths):
        raise ValueError(f"--shape takes lengths such as 8,-1,64, not {text!r}")
    return [int(length) for length in lengths]
