"""The shell command that repeats a request."""

import shlex

from tenspan.testing.servers.address import Address
from tenspan.testing.servers.key import VARIABLE, Key


def curl_command(address: Address, path: str, body: str | None, key: Key) -> str:
    """One line for a POSIX shell. `body` is JSON in ASCII, so it holds no control character."""

    def word(text: str) -> str:
        return f'"${VARIABLE}"'.join(map(shlex.quote, key.split(text)))

    # Without --globoff, curl reads the brackets of an IPv6 address as a range.
    words = ["curl", "-sS", *["--globoff"] * ("[" in address.root), word(address.root + path)]
    if address.is_local:
        words.append("--noproxy '*'")
    if key:
        words.append(f'-H "Authorization: Bearer ${VARIABLE}"')
    if body is not None:
        words += ["-H 'Content-Type: application/json'", "-d", word(body)]
    return " ".join(words)
