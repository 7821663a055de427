"""Handing a descriptor to another process, which only a Unix socket can do without privileges.

The socket's name is abstract: it is no file, and goes with its process. Anyone may connect to such
a name, or take it over later, so each side checks the other's user.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tenspan.memory.sharing.tickets import NAME_BYTES

Answer = dict[str, Any]

PATIENCE_SECONDS = 120
_LONGEST_ANSWER = 1 << 14
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _address(exporter: bytes) -> str:
    return f"\0tenspan-{exporter.hex()}"


def _is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


class Listener:
    """Replies to each request with `answer(offer)`: a message, and descriptors that it closes."""

    def __init__(self, answer: Callable[[bytes], tuple[Answer, list[int]]]) -> None:
        self.name = os.urandom(NAME_BYTES)
        self._answer, self._stopping = answer, False
        self._socket = _new_socket()
        self._socket.settimeout(None)  # whatever the program's default
        self._socket.bind(_address(self.name))
        self._socket.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._accept, name="tenspan-share", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._socket.shutdown(socket.SHUT_RDWR)  # wakes accept, which close does not
        # At exit, a daemon thread that wakes never ends. A finaliser may call this on any thread.
        if not sys.is_finalizing() and threading.current_thread() is not self._thread:
            self._thread.join()
        self._socket.close()

    def disown(self) -> None:
        """In a forked child, whose copy would keep callers waiting after the exporter has gone."""
        self._socket.close()

    def _accept(self) -> None:
        while not self._stopping:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # stopping, or out of descriptors for now
                time.sleep(0 if self._stopping else 0.05)
                continue
            if not _is_same_user(connection):
                connection.close()
                continue
            try:  # an answer may wait for the GPU, which must not hold up other offers
                threading.Thread(target=self._reply, args=(connection,), daemon=True).start()
            except RuntimeError:  # out of threads, or Python is waiting for its children to exit
                self._reply(connection)

    def _reply(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the caller has gone
            connection.settimeout(PATIENCE_SECONDS)
            message, descriptors = self._answer(connection.recv(NAME_BYTES))
            with _closing(descriptors):
                socket.send_fds(connection, [json.dumps(message).encode()], descriptors)


@contextlib.contextmanager
def _closing(descriptors: list[int]) -> Iterator[None]:
    try:
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@contextlib.contextmanager
def ask(exporter: bytes, offer: bytes) -> Iterator[tuple[Answer | None, list[int]]]:
    """The answer, or None if nobody gives one, and its descriptors, which last until the end."""
    with _new_socket() as connection:
        try:
            connection.settimeout(None)  # with one, a full backlog fails instead of waiting
            connection.connect(_address(exporter))
            if not _is_same_user(connection):
                raise PermissionError(
                    "this handle is from another user's process; run both as the same user"
                )
            connection.settimeout(PATIENCE_SECONDS)
            connection.send(offer, socket.MSG_NOSIGNAL)
            message, descriptors, flags, _ = socket.recv_fds(connection, _LONGEST_ANSWER, 1)
        except ConnectionError:
            message, descriptors, flags = b"", [], 0
        except TimeoutError:
            raise TimeoutError(
                f"the exporter gave no answer in {PATIENCE_SECONDS} s: it is stopped, or the work "
                "that it queued before share has not finished; attach again later"
            ) from None
    with _closing(descriptors):
        if flags & socket.MSG_CTRUNC:
            raise OSError("cannot attach: this process has too many open files; raise ulimit -n")
        yield json.loads(message) if message else None, descriptors
