"""The options that several commands have."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tenspan.testing.precisions import PRECISIONS

DType = Annotated[str | None, typer.Option(help="The type of bytes that a file leaves untyped.")]
Shape = Annotated[str | None, typer.Option(help="A raw dump's shape, such as 8,-1,64.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Open torch.save files, if you trust their source.")
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Let the checkpoint run its own Python code."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

_TRTLLM = "TensorRT-LLM's files"
Inputs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The prompts file.", rich_help_panel=_TRTLLM)
]
PadId = Annotated[int | None, typer.Option(help="What pads prompts.", rich_help_panel=_TRTLLM)]
EndId = Annotated[
    list[int] | None,
    typer.Option(help="What ends an output; may be repeated.", rich_help_panel=_TRTLLM),
]


def parse_shape(text: str | None) -> list[int] | None:
    if text is None:
        return None
    lengths = re.split(r"[,x\s]+", text.strip("()[], "))
    if not all(re.fullmatch(r"\d+|-1", length) for length in lengths):
        raise ValueError(f"--shape takes lengths such as 8,-1,64, not {text!r}")
    return [int(length) for length in lengths]


PRECISION_NAMES = ", ".join(PRECISIONS)


def items(given: list[str] | None) -> list[str]:
    """An option may be repeated, or list its values with commas."""
    return [item.strip() for option in given or () for item in option.split(",") if item.strip()]
