"""What must hold under every policy before any value is compared."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tenspan.testing.arguments import as_integer, as_optional_integer
from tenspan.testing.runs.holdings import VALUES, lacking
from tenspan.testing.runs.output import FIELDS, Output, prompt_fault, response_faults, shape_faults
from tenspan.testing.runs.run import Run
from tenspan.testing.runs.values import Key, RequestId, as_request
from tenspan.testing.verification.failure import Failure, failure_at, from_slip

# An expected key and the run's output, then the golden's key and output for it.
Paired = tuple[Key, Output, Key, Output]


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
        return self.golden.is_search and self.run.temperature == 0

    def expected(self) -> Iterator[tuple[Key, Output | None, Key, Output | None]]:
        """Request by request. A greedy golden's one output stands for every copy of it."""
        outputs, golden_outputs = self.run._outputs, self.golden._outputs
        has_beams = self.golden.beam_width > 1
        for request in self.golden.prompts:
            for beam in range(self.beams):
                key = request, beam
                golden_key = key if has_beams or not beam else (request, 0)
                yield key, outputs.get(key), golden_key, golden_outputs.get(golden_key)

    def paired(self) -> Iterator[Paired]:
        """The expected outputs that both runs hold."""
        for key, output, golden_key, golden_output in self.expected():
            if output is not None and golden_output is not None:
                yield key, output, golden_key, golden_output

    @functools.cached_property
    def golden_tokens(self) -> int:
        return sum(len(output.tokens) for _, _, _, output in self.expected() if output is not None)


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
    return [
        *_presence(scope),
        *_prompts(scope),
        *_fields(scope),
        *_responses(scope),
        *_equal_beams(scope),
    ]


def _presence(scope: Scope) -> Iterator[Failure]:
    golden, run = scope.golden, scope.run
    if not golden.prompts:
        yield Failure("missing", message="the golden has no prompts, so nothing can be checked")
    for key, output, _, golden_output in scope.expected():
        if output is None:
            is_unreturned = key[1] > 0 and (key[0], 0) in run
            hint = "; if it returns only the best beams, pass sequences" if is_unreturned else ""
            yield failure_at("missing", key, f"the run has no such output{hint}")
        elif golden_output is None:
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
        elif given is not None and (slip := prompt_fault(prompt, given, "the prompt")):
            yield Failure("prompt", request, None, *slip[1:], message=slip.message)


def _fields(scope: Scope) -> Iterator[Failure]:
    named = scope.fields
    kinds = {(_holdings(output), _holdings(golden)) for _, output, _, golden in scope.paired()}
    for name in VALUES if kinds else ():
        keys = (key for _, _, key, _ in scope.paired())
        held, without = _lacking(scope.golden, keys, name, {name in own for _, own in kinds})
        for key in without if held else ():
            message = f"in the golden, it lacks the {name} of other outputs"
            yield failure_at("missing", key, message, None, name)
        keys = (key for key, _, _, _ in scope.paired())
        held, without = _lacking(scope.run, keys, name, {name in own for own, _ in kinds})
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


def _holdings(output: Output) -> tuple[str, ...]:
    names = tuple(output._fields)
    return names if output.cum_log_prob is None else (*names, "cum_log_prob")


def _lacking(run: Run, keys: Iterable[Key], name: str, holds: set[bool]) -> tuple[bool, list[Key]]:
    """`lacking`, which is needed only where some hold the value and others do not."""
    return (holds.pop(), []) if len(holds) == 1 else lacking(run, list(dict.fromkeys(keys)), name)


def _responses(scope: Scope) -> Iterator[Failure]:
    for key, output, _, expected in scope.paired():
        prompt = scope.golden.prompts[key[0]]
        for kind, slip in response_faults(output).items():
            if kind != "stream" or not scope.is_search:
                yield from_slip(kind, key, slip)
        for slip in shape_faults(output, len(scope.run.prompts.get(key[0], prompt))):
            yield from_slip("shape", key, slip)
        broken = [slip for kind, slip in response_faults(expected).items() if kind == "shape"]
        for slip in broken + shape_faults(expected, len(prompt)):
            yield from_slip("shape", key, slip._replace(message=f"in the golden, {slip.message}"))


def _equal_beams(scope: Scope) -> Iterator[Failure]:
    judged = (each for each in scope.paired() if each[0] not in scope.flaky)
    for _, beams in itertools.groupby(judged if scope.is_search else (), lambda each: each[0][0]):
        first_with: dict[tuple[int, ...], int] = {}
        for key, output, _, _ in beams:
            if (first := first_with.setdefault(tuple(output.tokens), key[1])) != key[1]:
                message = f"it equals beam {first}, and a search never gives a sequence twice"
                yield failure_at("sampler", key, message)
