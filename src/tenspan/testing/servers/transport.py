"""HTTP requests to one server, bounded in number, concurrency, time and size."""

import contextlib
import itertools
import json
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import anyio
import httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tenspan.testing.servers.address import Address
from tenspan.testing.servers.curl import curl_command
from tenspan.testing.servers.errors import ServerError, StatusError
from tenspan.testing.servers.fields import Field
from tenspan.testing.servers.key import VARIABLE, Key

MAX_REQUESTS = 2000
MAX_CONCURRENCY = 8
MAX_REPLY_BYTES = 16 << 20
RETRY_WAITS = (0.25, 1.0, 3.0)
MAX_RETRY_AFTER = 20.0
LOOK_UP_SECONDS = 15.0

_PASSING_STATUSES = {408, 429, *range(500, 600)} - {501}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Answer(NamedTuple):
    json: Field
    seconds: float


class _Response(NamedTuple):
    status: int
    headers: httpx.Headers
    content: bytes


class Transport:
    """Requests run on an event loop, because only there can a deadline stop a reply that drips."""

    def __init__(
        self,
        address: Address,
        key: Key,
        timeout: float | None,
        portal: BlockingPortal,
        client: httpx.AsyncClient,
    ) -> None:
        self.address, self.key, self.url = address, key, key.hidden_in(address.root)
        self._timeout, self._portal, self._client = timeout, portal, client
        self._places = anyio.Semaphore(MAX_CONCURRENCY)
        self._numbers = itertools.count(1)

    def get(self, path: str) -> Field:
        seconds = min(LOOK_UP_SECONDS, self._timeout or LOOK_UP_SECONDS)
        return self._portal.call(self._ask, path, None, seconds).json

    def post(self, path: str, body: Mapping[str, Any], seconds: float) -> Answer:
        """`seconds` is the time allowed, unless the user chose another."""
        text = json.dumps(body, separators=(",", ":"))
        return self._portal.call(self._ask, path, text, self._timeout or seconds)

    async def _ask(self, path: str, body: str | None, seconds: float) -> Answer:
        curl, url = curl_command(self.address, path, body, self.key), self.url + path
        waits = list(RETRY_WAITS)
        async with self._places:
            while True:
                if next(self._numbers) > MAX_REQUESTS:
                    raise ServerError(f"{url} was not asked: {MAX_REQUESTS} requests are the limit")
                start, asked_wait = time.perf_counter(), 0.0
                try:
                    with anyio.fail_after(seconds):
                        response = await self._exchange(path, body, curl)
                except TimeoutError:
                    late = f"{url} gave no whole reply in {seconds:.3g} s: it hangs, or is too slow"
                    raise ServerError(late, curl) from None
                except httpx.HTTPError as error:
                    if not waits:
                        raise ServerError(self._broken(url, error), curl) from None
                else:
                    if not waits or response.status not in _PASSING_STATUSES:
                        return Answer(self._read(url, response, curl), time.perf_counter() - start)
                    asked_wait = _retry_after(response.headers)
                await anyio.sleep(max(waits.pop(0), asked_wait))

    async def _exchange(self, path: str, body: str | None, curl: str) -> _Response:
        method = "GET" if body is None else "POST"
        headers = {} if body is None else {"Content-Type": "application/json"}
        content = bytearray()
        async with self._client.stream(
            method, self.address.root + path, content=body, headers=headers
        ) as response:
            # httpx would inflate a compressed reply without a limit.
            async for chunk in response.aiter_raw():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    break
        if len(content) <= MAX_REPLY_BYTES and "Content-Encoding" in response.headers:
            with contextlib.suppress(zlib.error):  # what is not inflated is reported as no JSON
                content[:] = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(
                    content, MAX_REPLY_BYTES + 1
                )
        if len(content) > MAX_REPLY_BYTES:
            limit = f"{MAX_REPLY_BYTES >> 20} MiB"
            raise ServerError(f"the reply of {self.url}{path} is over the limit of {limit}", curl)
        return _Response(response.status_code, response.headers, bytes(content))

    def _read(self, url: str, response: _Response, curl: str) -> Field:
        text = response.content.decode("utf-8-sig", "replace")
        try:
            reply = Field(json.loads(text), curl)
        except (ValueError, RecursionError):
            reply = Field(None, curl)
        is_success = 200 <= response.status < 300
        if is_success and reply and not reply["error"].value:
            return reply
        said = self.key.quoted(_message_in(reply) or text)
        if is_success:
            what = "an error" if reply else "something that is not JSON"
            raise StatusError(f'{url} replied with {what}: "{said}"', curl, response.status, said)
        status = f"{response.status} {httpx.codes.get_reason_phrase(response.status)}".strip()
        message = f"{url} answered {status}" + (f' ("{said}")' if said else "")
        raise StatusError(message + self._remedy(response), curl, response.status, said)

    def _remedy(self, response: _Response) -> str:
        if response.status in (401, 403):
            return f": check the key in {VARIABLE}" if self.key else f": set {VARIABLE} to its key"
        if 300 <= response.status < 400:
            target = self.key.quoted(response.headers.get("Location", ""))
            return f': no redirect is followed, so pass "{target}" as the URL if you trust it'
        if response.status in _PASSING_STATUSES:
            return f", on each of {len(RETRY_WAITS) + 1} tries"
        return ""

    def _broken(self, url: str, error: httpx.HTTPError) -> str:
        cause = self.key.quoted(str(error) or type(error).__name__)
        if isinstance(error, httpx.ConnectError | httpx.ProxyError):
            return (
                f"cannot connect to {self.url} ({cause}): check the URL, and that the server runs"
            )
        return f"the reply of {url} was cut short or is not HTTP ({cause})"


@contextlib.contextmanager
def open_transport(address: Address, timeout: float | None) -> Iterator[Transport]:
    key = Key()
    client = httpx.AsyncClient(
        headers={"Accept-Encoding": "identity", "User-Agent": "tenspan", **key.headers},
        timeout=None,
        follow_redirects=False,
        # Given a transport, httpx ignores the environment's proxies, which cannot reach this host.
        transport=httpx.AsyncHTTPTransport() if address.is_local else None,
    )
    # An exception, such as Ctrl-C, cancels the requests that are under way.
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Transport(address, key, timeout, portal, client)


def _retry_after(headers: httpx.Headers) -> float:
    asked = headers.get("Retry-After", "")
    return min(float(asked), MAX_RETRY_AFTER) if asked.isdecimal() else 0.0


def _message_in(reply: Field) -> str:
    places = reply["error"]["message"], reply["error"], reply["message"], reply["detail"]
    return next((place.text() for place in places if isinstance(place.value, str)), "")
