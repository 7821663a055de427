"""`template`: the ids that the server makes of a chat, of a text, and of ids."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from tenspan.testing.auditing.case import Case
from tenspan.testing.auditing.findings import Finding, Outcome
from tenspan.testing.auditing.session import Session
from tenspan.testing.auditing.subject import Subject
from tenspan.testing.reference.prompts import encode
from tenspan.testing.runs import shared_prefix
from tenspan.testing.servers import ChatPrompt, Request, UnsupportedError
from tenspan.testing.verification.text import counted

_SYSTEM = {"role": "system", "content": "Answer in one sentence."}
_QUESTION = {"role": "user", "content": "Where does the river end?"}
_FOLLOW_UP = [
    {"role": "assistant", "content": "It ends in the sea."},
    {"role": "user", "content": "And where does it begin?"},
]
_CHATS = ([_SYSTEM, _QUESTION], [_QUESTION], [_SYSTEM, _QUESTION, *_FOLLOW_UP])
_TEXT = "The river ends in the sea."
_SHOWN_TOKENS = 6
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def send(session: Session) -> None:
    server, subject = session.server, session.subject
    if subject is not None and subject.tokenizer is None:
        raise UnsupportedError(subject.tokenizer_error)
    # A function is given ids, so it has no text to get wrong.
    if server.info.url:
        with session.attempt("template"):
            session.send("template/text/0", Request(_TEXT, 1, use_cache=False))
    if subject is not None and not subject.tokenizer.chat_template:
        raise UnsupportedError("the model has no chat template")
    for messages in _CHATS:
        # A template may refuse a system message, and the chat is then left out.
        is_renderable = subject is None or _expected(messages, subject.tokenizer) is not None
        if is_renderable and (messages[0] is _SYSTEM or not server.info.has_own_system_message):
            with session.attempt("template"):
                session.send_chat(messages)


def _expected(prompt: Any, tokenizer: Any, **variables: Any) -> list[int] | None:
    with contextlib.suppress(ValueError):
        return list(encode(0, prompt, tokenizer, **variables))
    return None


def _expected_on(time: float, messages: Any, given: ChatPrompt, tokenizer: Any) -> list[int] | None:
    """A template may hold the date, and the server may be in any time zone."""
    dates = (datetime.fromtimestamp(time) + timedelta(days) for days in (0, -1, 1))
    found = [_expected(messages, tokenizer, **_dated(tokenizer, date)) for date in dates]
    return next((ids for ids in found if _agree(ids, given.ids, given.count)), found[0])


def _dated(tokenizer: Any, date: datetime) -> dict[str, str]:
    """transformers passes no function to a template, so the date is written into its text."""
    if not tokenizer.chat_template or not _NOW.search(template := tokenizer.get_chat_template()):
        return {}
    return {"chat_template": _NOW.sub(lambda call: repr(date.strftime(call[2])), template)}


def _agree(expected: list[int] | None, ids: list[int] | None, count: int) -> bool:
    return expected is None or (count == len(expected) and ids in (None, expected))


def judge(case: Case) -> Outcome:
    assert case.subject is not None
    transcript = case.transcript
    covered = f"the token ids of {counted(len(transcript.chats), 'chat')}"
    if any(chat.prompt.ids is None for chat in transcript.chats):
        covered = f"the number of tokens in {counted(len(transcript.chats), 'chat')}"
    covered += " and of a text" * bool(transcript.of("template"))
    faults: dict[str, Finding] = {}
    for what, expected, ids, count, curl in _prompts(case, case.subject):
        if expected is not None and not _agree(expected, ids, count):
            cause, evidence = _difference(case.subject, what, expected, ids, count)
            faults.setdefault(what, Finding("template", cause, evidence, curl or None))
    return Outcome(covered, list(faults.values()))


def _prompts(
    case: Case, subject: Subject
) -> Iterator[tuple[str, list[int] | None, list[int] | None, int, str]]:
    """What was sent, the ids that it should give, and those that it gave, or their number."""
    transcript, tokenizer = case.transcript, subject.tokenizer
    for messages, prompt in transcript.chats if tokenizer else ():
        expected = _expected_on(transcript.started, messages, prompt, tokenizer)
        yield "a chat", expected, prompt.ids, prompt.count, prompt.curl
    for exchange in transcript.exchanges.values():
        sent, reply, count = exchange.request.prompt, exchange.reply, exchange.given_count
        ids = reply.prompt if count == len(reply.prompt) else None
        if not isinstance(sent, str) and transcript.info.takes_ids:
            yield "a prompt of ids", list(sent), ids, count, reply.curl
        elif (
            exchange.probe == "template" and tokenizer and not transcript.info.only_chats and count
        ):
            yield "a text", _expected(sent, tokenizer), ids, count, reply.curl


def _difference(
    subject: Subject, what: str, expected: list[int], ids: list[int] | None, count: int
) -> tuple[str, str]:
    """The cause and the evidence."""
    check = "the chat template" if what == "a chat" else "the tokenizer"
    evidence = f"it makes {count} tokens of {what}, where the model expects {len(expected)}"
    if ids is None:
        hint = " and whether a start token is added" * (abs(count - len(expected)) == 1)
        return f"{what} gets the wrong number of tokens: check {check}{hint}", evidence
    if ids[1:] == expected:
        fault = "doubled" if ids[0] == ids[1] else "added, which the model does not expect"
        return f"in {what}, the start token {subject.token(ids[0])} is {fault}", evidence
    if ids == expected[1:]:
        return f"in {what}, the start token {subject.token(expected[0])} is missing", evidence
    place = shared_prefix(ids, expected)
    got, wanted = (subject.text(each[place:][:_SHOWN_TOKENS]) for each in (ids, expected))
    evidence = f"from token {place} on it has {got}, where the model expects {wanted}"
    return f"{what} gets other tokens than the model expects: check {check}", evidence
