"""`tenspan record`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tenspan import testing
from tenspan.cli import options
from tenspan.cli.failures import bad_input_exits
from tenspan.io.header_checks import RepeatedNameError, without_repeats
from tenspan.io.opened import quoted
from tenspan.testing.runs.folders import replaces, require_replaceable
from tenspan.testing.text import printable


def record(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write the golden to.")],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="UTF-8 text, a prompt a line; or a .json list of strings or token lists.",
        ),
    ] = None,
    score: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Score this run's tokens instead.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Stop an output here.", show_default="32")
    ] = None,
    beam_width: Annotated[
        int | None, typer.Option(metavar="N", help="Search with N beams.", show_default="1")
    ] = None,
    length_penalty: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Rank beams by log-prob over length to this power.", show_default="0"
        ),
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go past the end token.")
    ] = False,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="If not the model's own.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="What the model computes in.")] = "float32",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    inputs: options.Inputs = None,
    pad_id: options.PadId = None,
    end_id: options.EndId = None,
) -> None:
    """Write a golden: a model's output for some prompts, or its scoring of an engine's run."""
    generating = _given(
        max_new_tokens=max_new_tokens,
        beam_width=beam_width,
        length_penalty=length_penalty,
        ignore_eos=ignore_eos or None,
        tokenizer=tokenizer,
    )
    loading = _given(inputs=inputs, pad_id=pad_id, end_id=end_id)
    with bad_input_exits():
        require_replaceable(out)  # before the model's work, not after it
        if prompts is not None and score is None:
            _refuse(loading, "--score")
            texts = read_prompts(prompts)
            golden = testing.record(model, texts, dtype=dtype, device=device, **generating)
        elif score is not None and prompts is None:
            _refuse(generating, "--prompts")
            run = testing.Run.load(score, **loading)
            if any(replaces(out, source) for source in (score, inputs) if source):
                raise ValueError(f"the golden would replace the run in {out}: write it elsewhere")
            golden = testing.score(model, run, dtype=dtype, device=device)
        else:
            raise ValueError("pass either --prompts FILE or --score RUN")
        golden.save(out)
        tokens = sum(len(golden[key].tokens) for key in golden)
        print(printable(f"wrote {out} (requests: {len(golden.prompts)}, new tokens: {tokens})"))


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _refuse(given: dict[str, Any], owner: str) -> None:
    for name in given:
        raise ValueError(f"--{name.replace('_', '-')} applies only with {owner}")


def read_prompts(path: Path) -> Any:
    """Blank lines and spaces at the end of a line are dropped, as editors hide them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (at byte {error.start}): save it so") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes): save it so")
    if path.suffix.lower() != ".json":
        prompts = [line.rstrip() for line in text.split("\n") if line.strip()]
    else:
        try:
            prompts = json.loads(text, object_pairs_hook=without_repeats)
        except RepeatedNameError as error:
            repeated = f"names {quoted(error.args[0])} twice"
            raise ValueError(f"{path} {repeated}: give each prompt its own id") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not prompts or not isinstance(prompts, list | dict):
        raise ValueError(f"{path} holds no prompts")
    return prompts
