"""`tenspan record`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tenspan import testing
from tenspan.cli import options
from tenspan.cli.failures import bad_input_exits
from tenspan.cli.progress import progress_bar
from tenspan.cli.prompts_file import read_prompts
from tenspan.testing.runs import replaces, require_replaceable
from tenspan.testing.text import printable


def record(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write the golden to.")],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Text with a prompt on each line, or a .json, .jsonl or .csv file.",
        ),
    ] = None,
    prompt_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The key or column that holds the prompt.")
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
        bool, typer.Option("--ignore-eos", help="Go past the end tokens.")
    ] = False,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="If not the model's own.")
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Keep this precision's noise; may be repeated. One of {options.PRECISION_NAMES}"
            ", or none.",
            show_default="bf16, fp16",
        ),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Keep whole rows of logits, which are far larger.")
    ] = False,
    dtype: Annotated[str, typer.Option(help="What the model computes in.")] = "float32",
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for every GPU.")] = "cpu",
    trust_remote_code: options.TrustRemoteCode = False,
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
    running: dict[str, Any] = {
        "dtype": dtype,
        "device": device,
        "trust_remote_code": trust_remote_code,
    }
    if precision is not None:
        running["precisions"] = [name for name in options.items(precision) if name != "none"]
    with bad_input_exits():
        require_replaceable(out)  # before the model's work, not after it
        if prompts is not None and score is None:
            _refuse(loading, "--score")
            given = read_prompts(prompts, prompt_field)
            with progress_bar() as progress:
                golden = testing.record(model, given, progress=progress, **running, **generating)
        elif score is not None and prompts is None:
            _refuse(generating | _given(prompt_field=prompt_field), "--prompts")
            run = testing.Run.load(score, **loading)
            if any(replaces(out, source) for source in (score, inputs) if source):
                raise ValueError(f"the golden would replace the run in {out}: write it elsewhere")
            with progress_bar() as progress:
                golden = testing.score(model, run, progress=progress, **running)
        else:
            raise ValueError("pass either --prompts FILE or --score RUN")
        (golden if full else golden.compact()).save(out)
        tokens = sum(len(golden[key].tokens) for key in golden)
        print(printable(f"wrote {out} (requests: {len(golden.prompts)}, new tokens: {tokens})"))


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _refuse(given: dict[str, Any], owner: str) -> None:
    for name in given:
        raise ValueError(f"--{name.replace('_', '-')} applies only with {owner}")
