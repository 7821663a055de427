"""Turning the steps that a server lists, by id or by text, into ids and their top log-probs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.vocabulary import Spelling, Vocabulary

Token = int | Spelling

_ID_AS_TEXT = re.compile(r"token_id:([0-9]{1,9})")


class Step(NamedTuple):
    token: Token
    log_prob: float
    top: list[tuple[Token, float]]


def completion_steps(log_probs: Field) -> list[Step] | None:
    """The parallel lists of an OpenAI completion. Some servers use the chat form there too."""
    if not log_probs["tokens"]:
        return chat_steps(log_probs["content"])
    steps = []
    for index, token in enumerate(log_probs["tokens"].items()):
        top = log_probs["top_logprobs"][index]
        pairs = [(_named(text), value.log_prob()) for text, value in top.pairs()] if top else []
        own, named = log_probs["token_logprobs"], _named(token.text())
        log_prob = own[index].log_prob() if own else dict(pairs).get(named, math.nan)
        steps.append(Step(named, log_prob, pairs))
    return steps


def chat_steps(entries: Field) -> list[Step] | None:
    """The entries of an OpenAI chat completion, whose form llama-server and Ollama follow."""
    if not entries:
        return None
    return [
        Step(*_candidate(entry), list(map(_candidate, entry["top_logprobs"].optional_items())))
        for entry in entries.items()
    ]


def _named(text: str) -> Token:
    return int(match[1]) if (match := _ID_AS_TEXT.fullmatch(text)) else text


def _candidate(entry: Field) -> tuple[Token, float]:
    token = entry["id"].count() if entry["id"] else _named(entry["token"].optional_text())
    if isinstance(token, str) and (values := entry["bytes"].value) and entry["bytes"].ids():
        if max(values) > 255:
            raise entry["bytes"].malformed("is out of range")
        token = bytes(values)
    return token, entry["logprob"].log_prob()


def spellings_in(steps: Sequence[Step]) -> list[Spelling]:
    tokens = [token for step in steps for token in (step.token, *(each for each, _ in step.top))]
    return list(dict.fromkeys(token for token in tokens if not isinstance(token, int)))


def resolve(
    steps: Sequence[Step], tokens: list[int] | None, vocabulary: Vocabulary, reply: Field
) -> tuple[list[int], list[dict[int, float]]]:
    """The generated ids and their top log-probs. `tokens` are the ids, if the server gave them."""
    ids = vocabulary.ids_of(spellings_in(steps))
    if tokens is None:
        tokens = []
        for step in steps:
            if (token := _id_of(step.token, ids)) is None:
                break  # The later steps follow a token that is not known.
            tokens.append(token)
        placed = dict(enumerate(steps))
    elif all(isinstance(step.token, int) for step in steps):
        placed = _placed_by_id(steps, tokens, reply)
    elif len(steps) == len(tokens):
        placed = dict(enumerate(steps))
    else:
        raise reply.malformed(f"has log-probs for {len(steps)} of its {len(tokens)} tokens")
    tops = [_top(placed[n], token, ids) if n in placed else {} for n, token in enumerate(tokens)]
    return tokens, tops


def _id_of(token: Token, ids: Mapping[Spelling, int]) -> int | None:
    return token if isinstance(token, int) else ids.get(token)


def _placed_by_id(steps: Sequence[Step], tokens: list[int], reply: Field) -> dict[int, Step]:
    """Some tokens may lack a step. One that fits in two places, among equal tokens, is dropped."""

    def places(in_order: Sequence[Step], order: range) -> list[int | None]:
        left = iter(order)
        return [next((n for n in left if tokens[n] == step.token), None) for step in in_order]

    earliest = places(steps, range(len(tokens)))
    latest = places(steps[::-1], range(len(tokens))[::-1])[::-1]
    if None in earliest:
        raise reply.malformed("has log-probs for other tokens than it generated")
    found = zip(earliest, latest, steps, strict=True)
    return {first: step for first, last, step in found if first is not None and first == last}


def _top(step: Step, chosen: int, ids: Mapping[Spelling, int]) -> dict[int, float]:
    """What ranks below an ambiguous candidate goes too, lest it seem that the server lost one."""
    found = [(_id_of(token, ids), value) for token, value in step.top]
    # Where texts are keys, equal ones merge, and may keep the best one's place but not its value.
    first = next((n for n, (token, _) in enumerate(found) if token is None), len(found))
    floors = [value for token, value in found[first:] if token != chosen]
    top = {
        token: value
        for token, value in found
        if token is not None and (token == chosen or not any(value <= floor for floor in floors))
    }
    if chosen not in top or math.isnan(step.log_prob):
        top[chosen] = step.log_prob
    return top
