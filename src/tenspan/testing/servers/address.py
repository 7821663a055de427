"""A server's URL, as people paste it."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

_ENDPOINT = re.compile(
    r"/(v1(/models|/completions|/chat/completions)?|completion|generate|api/(generate|chat|tags))$"
)
_HOST = re.compile(r"[\w.:-]+")
_EXAMPLE = "such as http://localhost:8080"


class Address(NamedTuple):
    root: str  # It ends before `/v1`, and without a slash.
    is_local: bool


def parse_address(url: str) -> Address:
    """No message repeats the URL, which may hold a password."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, _ = parts.hostname, parts.port
    except ValueError:
        raise ValueError(f"the URL has a bad host or port: pass one {_EXAMPLE}") from None
    if parts.scheme not in ("http", "https") or not host or not _HOST.fullmatch(host):
        raise ValueError(f"the URL needs http or https and a host: pass one {_EXAMPLE}")
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "the URL has a user, a password or a query, which would be written into the report: "
            "leave that out, and put the server's key in TENSPAN_API_KEY"
        )
    prefix = _ENDPOINT.sub("", parts.path.rstrip("/")).rstrip("/")
    return Address(f"{parts.scheme}://{parts.netloc}{quote(prefix, '/%:@=')}", _is_local(host))


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address
