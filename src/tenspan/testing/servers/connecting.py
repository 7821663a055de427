"""Recognising the server at a URL, and choosing among the models that it serves."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tenspan.testing.servers.address import parse_address
from tenspan.testing.servers.client import Link
from tenspan.testing.servers.errors import ServerError, StatusError
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.handshake import negotiate
from tenspan.testing.servers.key import Key
from tenspan.testing.servers.llama_server import LlamaServer
from tenspan.testing.servers.messages import Server
from tenspan.testing.servers.ollama import Ollama
from tenspan.testing.servers.sglang import SGLang
from tenspan.testing.servers.trtllm_serve import TRTLLM_SERVE
from tenspan.testing.servers.vllm import VLLM
from tenspan.testing.servers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tenspan.testing.servers.transport import Transport


@contextlib.contextmanager
def connect(
    url: str,
    *,
    tokenizer: Any | None = None,
    model: str | None = None,
    served_model: str | None = None,
    timeout: float | None = None,
) -> Iterator[Server]:
    """The server at `url`, until the block ends. Leaving it cancels the requests under way.

    Args:
        tokenizer: A transformers tokenizer, for a server that takes or gives text and not ids.
        model: The reference's name, which picks among several served models if it matches one.
        served_model: The server's own name for the model, which it must serve.
        timeout: The seconds allowed for each request. By default they grow with its tokens.
    """
    from tenspan.testing.servers.transport import open_transport  # httpx is slow to import

    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
    with open_transport(parse_address(url), timeout) as transport:
        card = _chosen(_cards(transport), model, served_model, transport.key)
        yield _recognised(Link(transport, Vocabulary(tokenizer), card))


def _recognised(link: Link) -> Server:
    for kind in (LlamaServer, SGLang):
        if link.owner == kind.owner:
            return kind(link)
    for dialect in (VLLM, TRTLLM_SERVE):
        if link.owner == dialect.owner:
            return negotiate(link, dialect)
    # A gateway may hide who is behind it, and many servers have adopted vLLM's fields.
    return Ollama(link) if Ollama.answers(link) else negotiate(link, VLLM)


def _cards(transport: "Transport") -> list[Field]:
    try:
        listing = transport.get("/v1/models")
    except StatusError as error:
        if not (error.is_refusal or error.status < 300):
            raise
        advice = "pass the URL of an inference server, up to its /v1"
        raise ServerError(f"{error}: {advice}", error.curl) from None
    if not (cards := listing["data"].optional_items()):
        raise ServerError(f"{transport.url} lists no model: load one first", listing.curl)
    return cards


def _chosen(cards: list[Field], model: str | None, served_model: str | None, key: Key) -> Field:
    names = [card["id"].text() for card in cards]
    for name, card in zip(names, cards, strict=True):
        # Ollama adds ":latest" to a name that has no tag.
        if (served_model or model) in (name, name.removesuffix(":latest")):
            return card
    if served_model is None:
        # vLLM lists each alias of a model, with the same root.
        roots = [card["root"].optional_text() or card["id"].text() for card in cards]
        alike = [n for n, root in enumerate(roots) if model and _short(root) == _short(model)]
        for found in alike, range(len(cards)):
            if len({roots[n] for n in found}) == 1:
                return cards[found[0]]
    problem = "several models" if served_model is None else f"no model {served_model!r}"
    listed = key.quoted(", ".join(names))
    raise ValueError(f"the server has {problem}: pass --served-model with one of {listed}")


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].removesuffix(":latest").casefold()
