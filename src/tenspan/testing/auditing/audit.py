"""`audit`, which sends the probes, keeps the replies, and has them judged."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tenspan.testing.arguments import as_integer, as_optional_integer
from tenspan.testing.auditing.case import Case
from tenspan.testing.auditing.function import Function
from tenspan.testing.auditing.judging import UNASKED, judge_probes
from tenspan.testing.auditing.probes import PROBES
from tenspan.testing.auditing.result import Audit
from tenspan.testing.auditing.session import Session, corpus_for
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.auditing.transcript import Transcript, require_savable
from tenspan.testing.precisions import as_precisions
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.reference.progress import Progress
from tenspan.testing.servers import (
    PromptTooLongError,
    Server,
    ServerError,
    UnsupportedError,
    connect,
)

_CONTEXT, _QUICK_CONTEXT, _LEAST_CONTEXT = 4096, 1024, 32
_SHRINKAGE = 0.75
_MOST_ERRORS = 2  # A server that breaks off this many probes in a row is left alone.


def audit(
    engine: str | os.PathLike[str] | Callable[..., Any],
    model: Any = None,
    *,
    precision: str | None = None,
    probes: Iterable[str] | None = None,
    quick: bool = False,
    max_context: int | None = None,
    device: object = "cpu",
    save: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    served_model: str | None = None,
    seed: int = 0,
    timeout: float | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Audit:
    """Sends probes to an engine, has `model` score what comes back, and returns an `Audit`.

    `engine` is a server's URL, a folder that `save` wrote, or a function. A function is given a
    list of requests to serve together, and returns a mapping for each, with its `tokens` and
    `top_log_probs`. `model` is the original Hugging Face name, folder or model. Without one, the
    engine is only compared with itself, and cannot pass.

    `precision` is the one that the engine is meant to have, and by default the checkpoint's.
    `probes` names those to send besides `prose` and `copy`, and `quick` sends fewer requests. No
    request is longer than `max_context`, which is 4,096 tokens by default and 1,024 if `quick`.
    `device` is where the reference runs, and `"auto"` spreads it over the GPUs. `save` is a folder
    for the replies, which are written after each probe and after an error.

    `tokenizer` replaces the model's own. `served_model` is the server's name for the model, if it
    has several. `seed` chooses the prompts. `timeout` is how many seconds one reply may take, which
    by default grows with its tokens. `trust_remote_code` and `progress` are as for `record`.
    """
    if precision is not None:
        as_precisions([precision])
    max_context = as_optional_integer("max_context", max_context, _LEAST_CONTEXT)
    asked = _asked(probes)
    seed, stages = as_integer("seed", seed), _Stages(progress)
    is_saved = _is_folder(engine)
    folder = None if save is None else Path(save)
    if folder is not None:
        if is_saved:
            raise ValueError(f"the replies in {engine} are saved already: leave out save (--save)")
        require_savable(folder)
    stages.announce("opening the model")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer, trust_remote_code)
    subject = None if model is None else Subject(model, tokenizer, device, trust_remote_code)
    tokenizer = tokenizer if subject is None else subject.tokenizer

    def judged(transcript: Transcript, session: Session | None) -> Audit:
        stated = precision or (subject.precision if subject else None)
        case = Case(transcript, subject, stated, session, stages.announce)
        return Audit(judge_probes(case, stages.advance))

    if is_saved:
        stages.done = len(PROBES)
        return judged(Transcript.load(Path(engine)), None)  # type: ignore[arg-type]
    options = {"model": subject and subject.name, "served_model": served_model, "timeout": timeout}
    with _opened(engine, tokenizer=tokenizer, **options) as server:
        if subject is not None:
            subject.require_vocabulary(server.info, [])
        corpus = corpus_for(server, subject, tokenizer, seed)
        context = _context(server, subject, max_context or (_QUICK_CONTEXT if quick else _CONTEXT))
        transcript = Transcript(server.info, corpus.has_ids)
        transcript.skipped = dict.fromkeys(PROBES.keys() - asked, UNASKED)
        session = Session(server, subject, corpus, transcript, context, quick, stages.announce)

        def keep() -> None:
            if folder is not None and any(e.reply.tokens for e in transcript.exchanges.values()):
                transcript.save(folder)

        try:
            # Saved replies may yet be scored elsewhere.
            for _ in _sent(session, subject is not None or (bool(folder) and corpus.has_ids)):
                keep()
                stages.advance()
            return judged(transcript, session)
        finally:
            keep()


class _Stages:
    """Each probe is one stage when it is sent, and one when it is judged."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self.done = progress, 0

    def announce(self, name: str) -> None:
        if self._progress is not None:
            self._progress(self.done, 2 * len(PROBES), name)

    def advance(self) -> None:
        self.done += 1


def _is_folder(engine: object) -> bool:
    if callable(engine) or (isinstance(engine, str) and "://" in engine):
        return False
    if not isinstance(engine, str | os.PathLike):
        raise TypeError(
            f"engine must be a URL, a folder or a function, not a {type(engine).__name__}"
        )
    if isinstance(engine, str) and re.fullmatch(r"[\w.-]+:\d+(/.*)?", engine):
        return os.path.exists(engine)
    if not os.path.exists(engine):
        # What was typed may hold a password, so it is not repeated.
        raise ValueError(
            "the engine is neither a URL, such as http://localhost:8000, nor a saved audit's folder"
        )
    return True


def _asked(probes: Iterable[str] | None) -> set[str]:
    names = set(PROBES if probes is None else [probes] if isinstance(probes, str) else probes)
    for name in sorted(names - PROBES.keys()):
        raise ValueError(f"there is no probe {name!r}: choose from {', '.join(PROBES)}")
    return names | {"prose", "copy"}


def _opened(engine: Any, **options: Any) -> contextlib.AbstractContextManager[Server]:
    return (
        contextlib.nullcontext(Function(engine)) if callable(engine) else connect(engine, **options)
    )


def _context(server: Server, subject: Subject | None, most: int) -> int:
    own = math.inf if subject is None else subject.reference.lengths.context
    # Some servers keep their last slot free.
    served = (server.info.context_length or math.inf) - 1
    if (context := int(min(own, served, most))) < _LEAST_CONTEXT:
        raise ValueError(
            f"the probes need a context of {_LEAST_CONTEXT} tokens, and the "
            f"{'model' if own < served else 'server'} has room for {context}"
        )
    return context


def _sent(session: Session, sends_all: bool) -> Iterator[None]:
    """Sends one probe at each step. Nothing can be judged if the very first request fails."""
    transcript, errors = session.transcript, 0
    for name, probe in PROBES.items():
        if transcript.skipped.get(name) == UNASKED:
            transcript.sent.append(name)
        elif errors == _MOST_ERRORS:
            transcript.skipped[name] = "the server had stopped answering"
            transcript.sent.append(name)
        elif sends_all or not probe.needs_model:
            try:
                _send_what_fits(session, name)
                errors = 0
            except ServerError as error:
                if not transcript.exchanges:
                    raise
                is_declined = type(error) is UnsupportedError
                (transcript.skipped if is_declined else transcript.errors)[name] = str(error)
                errors += not isinstance(error, UnsupportedError)
            transcript.sent.append(name)
            if session.subject is not None:
                session.subject.require_vocabulary(transcript.info, transcript.tokens(name))
        yield


def _send_what_fits(session: Session, name: str) -> None:
    """A server may have less room than it states, or state none."""
    while True:
        try:
            return PROBES[name].send(session)
        except PromptTooLongError as error:
            shorter = int(_SHRINKAGE * min(session.last_size, session.context))
            if shorter < _LEAST_CONTEXT:
                raise
            session.context = shorter
            session.transcript.forget(name)
            reason = f"nothing beyond {shorter:,} tokens was tried, because {error}"
            if session.transcript.skipped.get("length") != UNASKED:
                session.transcript.skipped["length"] = reason
