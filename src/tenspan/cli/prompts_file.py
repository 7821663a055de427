"""Reading prompts from text, JSON, JSON Lines or CSV. What could be read two ways is refused."""

import contextlib
import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from tenspan.io.header_checks import RepeatedNameError, without_repeats
from tenspan.io.opened import quoted
from tenspan.testing.reference.prompts import is_chat, is_message

_TEXT_FIELDS = ("prompt", "prompts", "text")
_LIST_FIELDS = ("messages", "input_ids", "prompt_token_ids")
_FIELDS = _TEXT_FIELDS + _LIST_FIELDS
# These would be part of the prompt, so ignoring them would record another one.
_UNSUPPORTED_FIELDS = (
    *("system", "system_prompt", "system_message", "history", "suffix", "decoder_input_ids"),
    *("tools", "functions", "documents", "image", "images", "multi_modal_data", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "continue_final_message"),
    *("image_data", "truncate_prompt_tokens", "instructions", "prefix"),
)
# So would ignoring one of these that is turned off. The last matters only for text.
_SWITCHES = ("add_generation_prompt", "enable_thinking", "think")
_TEXT_SWITCHES = (*_SWITCHES, "add_special_tokens")
# An object with several of these is one example of a data set, and does not map ids to prompts.
_EXAMPLE_FIELDS = {
    *("question", "instruction", "instructions", "input", "context", "query"),
    *("answer", "output", "response", "completion", "target"),
    *("system", "system_prompt", "user", "user_prompt", "assistant", "tokens", "attention_mask"),
    *("text_input", "bad_words", "stop_words"),
}
# Text and lists that a request body or a tokenizer's output has beside its prompt.
_COMPANION_FIELDS = ("id", "model", "stop", "attention_mask", "token_type_ids")
_DELIMITERS = ",;\t"
# Token ids or chat messages, as JSON or as pandas prints them into a cell.
_LIST_IN_CELL = re.compile(r"""\s*\[\s*(\d[\d,\s]*|\{\s*['"](role|content)['"].*)\]\s*""", re.S)
_IDS_IN_LINE = re.compile(r"\s*\d+([,\s]+\d+)+")
_FENCED = re.compile(r"\s*```\w*\s*\n.*\n```\s*", re.S)


def read_prompts(path: Path, field: str | None = None) -> list[Any] | dict[str, Any]:
    """The suffix gives the format. `field` names the key or column that holds the prompt."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (at byte {error.start}): save it so") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes): save it so")
    if not text.strip():
        raise ValueError(f"{path} holds no prompts")
    if _FENCED.fullmatch(text):
        raise ValueError(f"{path} is inside a Markdown code fence: remove its two ``` lines")
    fields = _FIELDS if field is None else (_plain(field),)
    try:
        match path.suffix.lower():
            case ".json":
                prompts = _from_json(text, fields)
            case ".jsonl" | ".ndjson" if "\n" in text.strip() and _is_json(text):
                prompts = _from_json(text, fields)  # one indented document, under the wrong suffix
            case ".jsonl" | ".ndjson":
                prompts = _from_json_lines(text, fields)
            case ".csv":
                prompts = _from_csv(text, fields, _DELIMITERS)
            case ".tsv":
                prompts = _from_csv(text, fields, "\t,;")
            case ".yaml" | ".yml" | ".toml" | ".xml" | ".jsonc" | ".json5":
                raise ValueError("this format is not read: save it as .txt, .json, .jsonl or .csv")
            case _ if field is not None:
                raise ValueError("--prompt-field needs a .json, .jsonl or .csv file")
            case _:
                prompts = _from_lines(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _from_lines(text: str) -> list[str]:
    """Blank lines and spaces at the end of a line are dropped, as editors hide them."""
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    if _is_json(text) or sum(map(_is_json, lines)) > len(lines) / 2:
        kind, suffix = "JSON", ".json or .jsonl"
    elif all(map(_IDS_IN_LINE.fullmatch, lines)):
        kind, suffix = "token ids", ".jsonl and put each line in square brackets, with commas"
    elif _is_header(lines[0]):
        kind, suffix = "a table with a header", ".csv"
    else:
        return lines
    raise ValueError(
        f"this looks like {kind}: name it {suffix}, or, if each line really is a prompt, "
        "put them in a .json list of strings"
    )


def _is_header(line: str) -> bool:
    names = [_plain(name).strip('"') for name in re.split(f"[{_DELIMITERS}]", line)]
    return any(name in _FIELDS for name in names) and not any(" " in name for name in names)


def _is_json(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), list | dict)
    return False


def _from_json(text: str, fields: tuple[str, ...]) -> list[Any] | dict[str, Any]:
    first_line, _, rest = text.strip().partition("\n")
    if rest and _is_json(first_line):  # `datasets` and pandas save JSON Lines under this suffix
        return _from_json_lines(text, fields)
    document = _parse(text, "it")
    if is_chat(document):
        return list(document)  # `record` decides whether this is one conversation
    if isinstance(document, list):
        return [_prompt(item, f"item {n}", fields) for n, item in enumerate(document)]
    if not isinstance(document, dict):
        raise ValueError("it is a single JSON value, not a list of prompts")
    names = {_plain(name): value for name, value in document.items()}
    is_example = len(names.keys() & _EXAMPLE_FIELDS) > 1
    if fields == _FIELDS and not is_example and not names.keys() & {*fields, "model", "role"}:
        return {name: _prompt(item, quoted(name), fields) for name, item in document.items()}

    # This is one request body, or a tokenizer's output. Either may hold a batch.
    found = _field_of(document, "its object", fields)
    for name, value in names.items():
        is_alike = not _could_be_prompt(found) and type(value) is type(found)
        is_other = fields == _FIELDS and name not in _FIELDS + _COMPANION_FIELDS
        if is_other and (is_alike or _could_be_prompt(value)):
            raise ValueError(
                f"{quoted(name)} could be another prompt's id, or a setting: "
                "put the prompts in a list, or pass --prompt-field"
            )
    is_batch = isinstance(found, list) and not (is_chat(found) or _is_ids(found))
    batch = found if is_batch else [found]
    return [_prompt(item, f"prompt {n}", _FIELDS) for n, item in enumerate(batch)]


def _from_json_lines(text: str, fields: tuple[str, ...]) -> list[Any]:
    lines = ((f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    return [_prompt(_parse(line, where), where, fields) for where, line in lines]


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except RepeatedNameError as error:
        raise ValueError(f"{where} names {quoted(error.args[0])} twice: rename one") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        near = " ".join(text[max(error.pos - 20, 0) : error.pos + 20].split())
        raise ValueError(
            f"{where} is not valid JSON near {quoted(near)} ({line}column {error.colno}: "
            f"{error.msg}): JSON allows no comment, trailing comma or single quotes"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None


def _prompt(item: Any, where: str, fields: tuple[str, ...]) -> Any:
    prompt = _field_of(item, where, fields) if isinstance(item, dict) else item
    if not _could_be_prompt(prompt):
        raise ValueError(
            f"{where} holds {quoted(prompt)}, not text, a list of token ids or a list of messages"
        )
    return prompt


def _could_be_prompt(value: object) -> bool:
    return isinstance(value, str) or is_chat(value) or _is_ids(value)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _field_of(record: dict[str, Any], where: str, fields: tuple[str, ...]) -> Any:
    if is_message(record) and "content" in record and fields == _FIELDS:
        raise ValueError(
            f"{where} is one chat message: put each conversation's messages in a list, [{{...}}]"
        )
    if "custom_id" in record and isinstance(record.get("body"), dict):  # OpenAI's batch format
        record = record["body"]
    if _has_padding(record.get("attention_mask")):
        raise ValueError(f"{where} is padded (its attention_mask has a 0): save it unpadded")
    name = _chosen(list(record), where, fields)
    switches = _SWITCHES if _plain(name) in _LIST_FIELDS else _TEXT_SWITCHES
    extra = record.get("extra_body")  # OpenAI's client sends these fields beside the others.
    for other, value in (record | (extra if isinstance(extra, dict) else {})).items():
        if value and other != name and _plain(other) in _UNSUPPORTED_FIELDS:
            raise ValueError(
                f"{where} has {quoted(other)}, which would be left out of the prompt: "
                "put it in the messages or the text, or remove it"
            )
        if _plain(other) in switches and str(value).lower() == "false":
            raise ValueError(
                f"{where} turns off {quoted(other)}, which would be ignored: "
                "give the token ids that your engine gets, or remove it"
            )
    return record[name]


def _has_padding(mask: object) -> bool:
    return any(map(_has_padding, mask)) if isinstance(mask, list) else mask == 0


def _chosen(names: list[str], where: str, fields: tuple[str, ...]) -> str:
    found = [name for name in names if _plain(name) in fields]
    if len(found) == 1:
        return found[0]
    problem = "several fields that could be" if found else f"no field ({', '.join(fields)}) for"
    raise ValueError(
        f"{where} has {problem} the prompt: choose among {quoted(found or names)} "
        "with --prompt-field"
    )


def _plain(name: str) -> str:
    return name.strip().lower()


def _from_csv(text: str, fields: tuple[str, ...], delimiters: str) -> list[Any]:
    """A header of one column shows no delimiter, so it gets the first of `delimiters`."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # long prompts pass the default
    lines = text.split("\n")
    if declared := re.fullmatch("sep=(.)", lines[0]):  # Excel's way to name the delimiter
        lines[0], delimiters = "", declared[1]
    start, delimiter = _find_header(lines, fields, delimiters)
    reader = csv.reader(
        io.StringIO("\n".join(lines[start:])),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in lines[start],
        strict=True,
    )
    prompts = []
    lines_by_width: dict[int, str] = {}
    try:
        header = next(reader)
        name = _chosen(header, "its header", fields)
        for row in reader:
            where = f"line {start + reader.line_num}"
            if not _filled(row) or row == header:  # joined files repeat their header
                continue
            if len(row) < len(header) or _filled(row[len(header) :]):
                raise ValueError(
                    f"{where} has {len(row)} cells, and the header {len(header)}: "
                    f"put double quotes around a prompt that holds {delimiter!r} or a line break"
                )
            lines_by_width.setdefault(len(row), where)
            cell = _field_of(dict(zip(header, row, strict=False)), where, fields)
            prompts.append(_from_cell(cell, name, where, fields))
    except csv.Error as error:
        raise ValueError(
            f"line {start + reader.line_num} is not valid CSV ({error}): put double quotes around "
            "a prompt that holds any, and write each one inside it twice"
        ) from None
    if len(lines_by_width) > 1 and len(header) == 1:
        raise ValueError(
            f"{lines_by_width[max(lines_by_width)]} ends with {delimiter!r}, which could be part "
            "of its prompt: remove it, or put it inside double quotes with the prompt"
        )
    return prompts


def _from_cell(cell: str, column: str, where: str, fields: tuple[str, ...]) -> Any:
    if not cell.strip():
        raise ValueError(f"{where} has no {quoted(column)}: fill it in, or remove the row")
    if _plain(column) in _LIST_FIELDS:
        return _prompt(_parse(cell, f"the {quoted(column)} cell of {where}"), where, fields)
    if _LIST_IN_CELL.fullmatch(cell):
        raise ValueError(
            f"{where} looks like token ids or messages, but {quoted(column)} is read as text: "
            "name the column input_ids or messages, or, if it really is text, use a .json file"
        )
    return cell


def _find_header(lines: list[str], fields: tuple[str, ...], delimiters: str) -> tuple[int, str]:
    """The header's index and delimiter. A title may stand above it, but no row of the table."""
    widest = dict.fromkeys(delimiters, 0)
    below_rows = None
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = _filled(
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            )
            if any(_plain(cell) in fields for cell in cells):
                if len(cells) > widest[delimiter]:
                    return index, delimiter
                below_rows = below_rows or index + 1
            widest[delimiter] = max(widest[delimiter], len(cells))
    if below_rows:
        raise ValueError(
            f"line {below_rows} could be the header, or a row of a table with no header: "
            "remove the lines above it, or add a header as the first line"
        )
    raise ValueError(
        f"it has no header with a column for the prompt ({', '.join(fields)}): "
        "add one, or name the column with --prompt-field"
    )


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
