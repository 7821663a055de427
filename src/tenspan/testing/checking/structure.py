"""What must hold under every policy before any value is compared."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tenspan.testing.arguments import as_integer, as_optional_integer
from tenspan.testing.checking.failure import Failure, failure_at, from_slip
from tenspan.testing.runs.holdings import VALUES, lacking
from tenspan.testing.runs.output import FIELDS, Output
from tenspan.testing.runs.run import Run, prompt_slip
from tenspan.testing.runs.values import Key, RequestId, as_request


class Paired(NamedTuple):
    output: Output
    golden_key: Key
    golden_output: Output


@dataclass(frozen=True)
class Scope:
    """Two runs, and what the caller asked to have compared."""

    golden: Run
    run: Run
    beams: int  # expected of each request
    fields: frozenset[str] | None
    flaky: frozenset[Key]
    vocab_size: int | None

    @property
    def is_search(self) -> bool:
        return self.golden._is_search and self.run.temperature == 0

    def expected_keys(self) -> Iterator[Key]:
        return ((request, beam) for request in self.golden.prompts for beam in range(self.beams))

    def golden_key(self, key: Key) -> Key:
        """A greedy golden's one output stands for every copy of it."""
        return key if self.golden.beam_width > 1 else (key[0], 0)

    @functools.cached_property
    def _golden_outputs(self) -> dict[Key, tuple[Key, Output]]:
        """For each expected key that the golden has an output for."""
        keys = ((key, self.golden_key(key)) for key in self.expected_keys())
        return {key: (own, self.golden[own]) for key, own in keys if own in self.golden}

    @functools.cached_property
    def paired(self) -> dict[Key, Paired]:
        """The expected outputs that both runs hold."""
        found = self._golden_outputs.items()
        return {key: Paired(self.run[key], *golden) for key, golden in found if key in self.run}

    def golden_tokens(self) -> int:
        return sum(len(output.tokens) for _, output in self._golden_outputs.values())


def scope_of(
    golden: Run,
    run: Run,
    fields: Iterable[str] | None = None,
    sequences: int | None = None,
    flaky: Iterable[tuple[RequestId, int]] = (),
    vocab_size: int | None = None,
) -> Scope:
    for name, given in (("golden", golden), ("run", run)):
        if not isinstance(given, Run):
            raise TypeError(f"{name} must be a Run, not a {type(given).__name__}; see Run.load")
    beams = golden.beam_width if sequences is None else as_integer("sequences", sequences, 1)
    if 1 < golden.beam_width < beams:
        raise ValueError(f"sequences={beams}, but the golden has only {golden.beam_width} beams")
    named = None if fields is None else frozenset([fields] if isinstance(fields, str) else fields)
    if named and (unknown := named - set(VALUES)):
        raise ValueError(f"there is no field {min(unknown)!r}: choose from {', '.join(FIELDS)}")
    skipped = frozenset(_flaky_key(golden, pair) for pair in flaky)
    return Scope(
        golden, run, beams, named, skipped, as_optional_integer("vocab_size", vocab_size, 1)
    )


def _flaky_key(golden: Run, pair: object) -> Key:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"flaky holds (request, beam) pairs, not {pair!r}")
    request = as_request(pair[0])
    if request not in golden.prompts:
        raise ValueError(f"flaky names request {request!r}, which the golden does not have")
    return request, as_integer("a flaky beam", pair[1], 0)


def structural_failures(scope: Scope) -> list[Failure]:
    paired = list(scope.paired)
    return [
        *_presence(scope),
        *_prompts(scope),
        *_fields(scope, paired),
        *_responses(scope, paired),
        *_equal_beams(scope, paired),
    ]


def _presence(scope: Scope) -> Iterator[Failure]:
    golden, run = scope.golden, scope.run
    if not golden.prompts:
        yield Failure("missing", message="the golden has no prompts, so nothing can be checked")
    for key in scope.expected_keys():
        if key in scope.paired:
            continue
        if key not in run:
            is_unreturned = key[1] > 0 and (key[0], 0) in run
            hint = "; if it returns only the best beams, pass sequences" if is_unreturned else ""
            yield failure_at("missing", key, f"the run has no such output{hint}")
        else:
            yield failure_at("missing", key, "the golden has no such output")
    for request, beam in run:
        if request not in golden.prompts:
            yield failure_at("unexpected", (request, beam), "the golden has no such request")
        elif beam >= scope.beams:
            message = f"only {scope.beams} of each request should be here (sequences sets that)"
            yield failure_at("unexpected", (request, beam), message)


def _prompts(scope: Scope) -> Iterator[Failure]:
    for request, prompt in scope.golden.prompts.items():
        given = scope.run.prompts.get(request)
        if given is None and (request, 0) in scope.run:
            yield Failure("prompt", request, message="the run has an output but no prompt")
        elif given is not None and (slip := prompt_slip(prompt, given, "the prompt")):
            yield Failure("prompt", request, None, *slip[1:], message=slip.message)


def _fields(scope: Scope, keys: list[Key]) -> Iterator[Failure]:
    named = scope.fields
    outputs = {key: pair.output for key, pair in scope.paired.items()}
    golden_outputs = {key: output for _, key, output in scope.paired.values()}
    for name in VALUES if keys else ():
        held, without = _lacking(scope.golden, golden_outputs, name)
        for key in without if held else ():
            message = f"in the golden, it lacks the {name} of other outputs"
            yield failure_at("missing", key, message, None, name)
        held, without = _lacking(scope.run, outputs, name)
        if held and named is not None and name not in named and name in FIELDS:
            message = f"the run holds {name}, which fields does not name"
            yield Failure("unexpected", actual=name, message=message)
        elif held:
            for key in without:
                yield failure_at(
                    "missing", key, f"it lacks the {name} of other outputs", None, name
                )
        elif named is not None and name in named:
            yield Failure("missing", expected=name, message=f"the run holds no {name}")


def _lacking(run: Run, outputs: dict[Key, Output], name: str) -> tuple[bool, list[Key]]:
    """`lacking`, which is needed only where some hold the value and others do not."""
    if name in FIELDS:
        holds = {name in output._fields for output in outputs.values()}
    else:
        holds = {getattr(output, name) is not None for output in outputs.values()}
    return (holds.pop(), []) if len(holds) == 1 else lacking(run, list(outputs), name)


def _responses(scope: Scope, keys: list[Key]) -> Iterator[Failure]:
    for key in keys:
        output, _, expected = scope.paired[key]
        prompt = scope.golden.prompts[key[0]]
        for kind, slip in output._slips.items():
            if kind != "stream" or not scope.is_search:
                yield from_slip(kind, key, slip)
        for slip in output._misfits(len(scope.run.prompts.get(key[0], prompt))):
            yield from_slip("shape", key, slip)
        broken = [slip for kind, slip in expected._slips.items() if kind == "shape"]
        for slip in broken + expected._misfits(len(prompt)):
            yield from_slip("shape", key, slip._replace(message=f"in the golden, {slip.message}"))


def _equal_beams(scope: Scope, keys: list[Key]) -> Iterator[Failure]:
    first_with: dict[tuple[RequestId, tuple[int, ...]], int] = {}
    for request, beam in keys if scope.is_search else ():
        if (request, beam) not in scope.flaky:
            first = first_with.setdefault((request, tuple(scope.run[request, beam].tokens)), beam)
            if first != beam:
                message = f"it equals beam {first}, and a search never gives a sequence twice"
                yield failure_at("sampler", (request, beam), message)
