"""What `verify` was asked to compare: its checked arguments, and the outputs that they pair up."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenspan.interop.values import on_host
from tenspan.ops.comparison.logits import cut_to_vocab
from tenspan.tensor import Tensor
from tenspan.testing.arguments import as_integer, as_optional_integer
from tenspan.testing.runs import (
    FIELDS,
    NEW_ROWS,
    VALUES,
    Key,
    Output,
    RequestId,
    Run,
    TopRows,
    as_request,
    fills_context,
    held_top_rows,
    is_from_reference,
    stop_length,
    top_entries,
    top_rows_from,
    top_rows_of,
)

NO_VALUES = np.empty(0)


class Pair(NamedTuple):
    """An output of the run, and the golden's output that it is compared with."""

    key: Key
    output: Output
    golden_key: Key
    golden_output: Output


class Lookalike(NamedTuple):
    """A beam that equals another."""

    end_rank: int  # Its place among those, which is that of its end token among the end tokens.
    golden_key: Key | None  # Of the golden's beam with that place, if there is one.


class Alignment(NamedTuple):
    """An output's tokens beside the golden's."""

    key: Key
    golden_key: Key
    prompt: list[int]
    tokens: list[int]
    golden_tokens: list[int]
    shared: int  # The number of leading tokens that are equal.
    diverges: bool  # Both have a token at step `shared`, and those differ.
    drops_end: bool  # The output is the golden's without its final end token.
    end_rank: int = 0  # As in `Lookalike`, for a beam that the golden lacks.

    @property
    def compared(self) -> int:
        """The number of steps that both sides computed from the same tokens."""
        return self.shared + self.diverges

    @property
    def stops_early(self) -> bool:
        """Whether the output is a start of the golden's, and shorter."""
        return self.shared == len(self.tokens) < len(self.golden_tokens)

    @property
    def is_whole(self) -> bool:
        """Whether the output is the golden's, with or without its final end token."""
        return self.drops_end or self.shared == len(self.tokens) == len(self.golden_tokens)

    @property
    def drawn_tokens(self) -> list[int]:
        """Those that the golden has a row for, with an end token that the output left out."""
        return self.golden_tokens[: self.shared + self.drops_end]

    def contexts(self) -> list[int]:
        """A hash of the prompt and the output up to each length, from 0 on.

        Rows that follow the same tokens have the same rounding errors, which are evidence once.
        """
        tokens = self.prompt + self.tokens
        return list(itertools.accumulate(tokens, lambda *pair: hash(pair), initial=0))


@dataclass(frozen=True)
class Scope:
    golden: Run
    run: Run
    beams: int  # The number of outputs that each request should have.
    fields: frozenset[str] | None
    flaky: frozenset[Key]
    vocab_size: int | None

    @property
    def is_sampled(self) -> bool:
        return self.run.temperature > 0

    @property
    def is_search(self) -> bool:
        return self.golden.is_search and not self.is_sampled

    @property
    def is_greedy(self) -> bool:
        return not self.is_sampled and not self.is_search

    @property
    def beam_width(self) -> int:
        return max(self.golden.beam_width, self.run.beam_width)

    @property
    def lacks_beams(self) -> bool:
        """Whether only the best few beams of a search are checked."""
        return self.is_search and self.beams < self.beam_width

    @property
    def length_penalty(self) -> float | None:
        stated = self.golden.length_penalty
        return self.run.length_penalty if stated is None else stated

    @functools.cached_property
    def forced_tokens(self) -> list[int]:
        """The model's settings start every output with these, whatever its logits prefer."""
        listed = self.golden.meta.get("forced_tokens", ())
        return [as_integer("a forced token of the golden", token) for token in listed]

    @functools.cached_property
    def stopping(self) -> Run:
        """An empty run with the settings that say where an output stops."""
        golden, run = self.golden, self.run
        ends, most = {*golden.end_ids, *run.end_ids}, golden.max_new_tokens or run.max_new_tokens
        ignores = golden.ignore_eos or (golden.scored and run.ignore_eos)
        if not golden.scored:
            # A recorded golden shows by its own outputs what its settings leave unsaid.
            outputs = [output.tokens for output in golden.outputs.values()]
            ignores = ignores or (bool(ends) and any(not ends.isdisjoint(t[:-1]) for t in outputs))
            unended = (len(t) for t in outputs if ignores or ends.isdisjoint(t[-1:]))
            most = most or max(unended, default=None)
        return Run(max_new_tokens=most, end_id=() if ignores else sorted(ends))

    @functools.cached_property
    def stated_stopping(self) -> Run:
        """`stopping`, without a greatest length that only the golden's outputs suggest."""
        most = self.golden.max_new_tokens or self.run.max_new_tokens
        return Run(max_new_tokens=most, end_id=self.end_ids)

    @functools.cached_property
    def stops_for_other_reasons(self) -> bool:
        """Whether an engine's own golden has stops that no setting explains.

        The engine may leave out its end tokens, or have stop strings.
        """
        outputs = self.golden.outputs.values()
        return self._is_engines_own and not all(self.is_finished(each.tokens) for each in outputs)

    @property
    def _is_engines_own(self) -> bool:
        return not (is_from_reference(self.golden) or self.golden.meta.get("cut_for_drafts"))

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that stop an output. There are none if the runs ignore end tokens."""
        return self.stopping.end_ids

    def is_finished(self, tokens: list[int]) -> bool:
        return stop_length(self.stopping, tokens) == len(tokens)

    def has_unseen_stop(self, aligned: Alignment) -> bool:
        """Whether an output stops elsewhere than the golden's, and no end token can show why."""
        if aligned.diverges:
            is_unstated = not (self.end_ids or self.stated_stopping.max_new_tokens)
            is_even = self._is_engines_own and not self.stops_for_other_reasons
            return is_unstated and is_even and len(aligned.tokens) < len(aligned.golden_tokens)
        if aligned.is_whole or not self.stops_for_other_reasons:
            return False
        if aligned.stops_early:
            rows = self.golden_top_rows(self.golden[aligned.golden_key])
            return self.is_search or rows is None or not self.end_ids
        tokens = aligned.tokens
        return len(tokens) <= (stop_length(self.stated_stopping, tokens) or len(tokens))

    def is_out_of_room(self, aligned: Alignment) -> bool:
        """Whether an output is cut short only because the model's context is full."""
        if not fills_context(self.golden, aligned.prompt, aligned.tokens):
            return False
        length, wanted = len(aligned.tokens), stop_length(self.stopping, aligned.tokens)
        is_cut = wanted is None or length < wanted
        return is_cut and (aligned.diverges or length <= len(aligned.golden_tokens))

    def expected_keys(self) -> Iterator[tuple[Key, Key]]:
        """Each key that the run should hold, request by request, and the golden's key for it."""
        has_beams = self.golden.beam_width > 1
        for request in self.golden.prompts:
            for beam in range(self.beams):
                # A greedy golden's one output stands for every copy of it.
                yield (request, beam), (request, beam if has_beams else 0)

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        """The expected outputs that both runs hold, including the flaky ones."""
        outputs, golden_outputs = self.run.outputs, self.golden.outputs
        return [
            Pair(key, outputs[key], golden_key, golden_outputs[golden_key])
            for key, golden_key in self.expected_keys()
            if key in outputs and golden_key in golden_outputs
        ]

    @functools.cached_property
    def judged_pairs(self) -> list[Pair]:
        """Those that are not flaky."""
        return [pair for pair in self.pairs if pair.key not in self.flaky]

    @functools.cached_property
    def lookalikes(self) -> dict[Key, Lookalike]:
        """The equal beams that may have left out different end tokens.

        A better end token ranks higher, so both runs have such beams in the same order.
        """
        groups = defaultdict(list)
        for key, output, _, _ in self.pairs if self.is_search and self.end_ids else ():
            if not self.is_finished(output.tokens):
                groups[key[0], *output.tokens].append(key)
        found: dict[Key, Lookalike] = {}
        for keys in (each[: len(self.end_ids)] for each in groups.values() if len(each) > 1):
            shown = self._golden_lookalikes(keys[0])
            found |= {key: Lookalike(rank, next(shown, None)) for rank, key in enumerate(keys)}
        return found

    def _golden_lookalikes(self, key: Key) -> Iterator[Key]:
        tokens = self.run[key].tokens
        forms = [tokens, *([*tokens, end] for end in self.end_ids)]
        for other in ((key[0], beam) for beam in range(self.golden.beam_width)):
            if other in self.golden and self.golden[other].tokens in forms:
                yield other

    @functools.cached_property
    def golden_tokens(self) -> int:
        outputs = self.golden.outputs
        return sum(len(outputs[key].tokens) for _, key in self.expected_keys() if key in outputs)

    def golden_has(self, tokens: list[int]) -> bool:
        """Whether any request of the golden has this output."""
        return tuple(tokens) in self._golden_outputs

    @functools.cached_property
    def _golden_outputs(self) -> set[tuple[int, ...]]:
        return {tuple(output.tokens) for output in self.golden.outputs.values()}

    def rows(self, logits: Tensor | None, count: int) -> Tensor | None:
        """`logits` without their padding, or None unless they have `count` rows."""
        if logits is None or len(logits) != count or logits.size == 0:
            return None
        if self.vocab_size is None:
            return logits
        return cut_to_vocab(logits, self.vocab_size, "the logits")

    def logits(self, output: Output) -> Tensor | None:
        return self.rows(output.logits, len(output.tokens))

    def golden_logits(self, output: Output) -> Tensor | TopRows | None:
        """A golden's logits, or else what it keeps of them."""
        return self.logits(output) if "logits" in output.fields else self.golden_top_rows(output)

    def golden_top_rows(self, output: Output) -> TopRows | None:
        if not output.tokens:
            return None
        if (held := held_top_rows(output)) is not None:
            return self.cut(held)
        if (logits := self.logits(output)) is not None:
            if (key := id(output)) not in self._summaries:  # The golden keeps the output alive.
                ends = self.golden.end_ids
                self._summaries[key] = top_rows_of(logits, NEW_ROWS, output.tokens, ends)
            return self._summaries[key]
        entries = top_entries(output)
        if entries is None or len(entries) != len(output.tokens):
            return None
        return self.cut(top_rows_from(entries.best(NEW_ROWS.entries)))

    @functools.cached_property
    def _summaries(self) -> dict[int, TopRows]:
        return {}

    def cut(self, rows: TopRows | None) -> TopRows | None:
        return rows if rows is None or self.vocab_size is None else rows.cut(self.vocab_size)

    @functools.cached_property
    def precisions(self) -> set[str]:
        """Those whose noise the golden holds for all its outputs."""
        held = [held_top_rows(output) for output in self.golden.outputs.values() if output.tokens]
        names = [set(() if rows is None else rows.twins) for rows in held]
        return set.intersection(*names) if names else set()

    def first_position(self, aligned: Alignment) -> int:
        """That of the token whose row chooses the first new one."""
        return 0 if self.golden.meta.get("encoder_decoder") else len(aligned.prompt) - 1


def has_whole_rows(output: Output) -> bool:
    """Whether a golden's output knows the probability of all other tokens, and not only its own."""
    return "logits" in output.fields or held_top_rows(output) is not None


def log_probs_in(output: Output) -> np.ndarray:
    """A copy, which is empty unless the output has a log-prob for each token."""
    held = output.log_probs
    if held is None or len(held) != len(output.tokens):
        return NO_VALUES
    return on_host(held).astype(np.float64)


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
