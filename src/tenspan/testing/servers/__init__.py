"""Talking to inference servers. Other packages import these names only."""

from tenspan.testing.servers.connecting import connect
from tenspan.testing.servers.errors import PromptTooLongError, ServerError, UnsupportedError
from tenspan.testing.servers.messages import (
    ChatPrompt,
    Finish,
    Messages,
    Reply,
    Request,
    Server,
    ServerInfo,
)

__all__ = [
    "ChatPrompt",
    "Finish",
    "Messages",
    "PromptTooLongError",
    "Reply",
    "Request",
    "Server",
    "ServerError",
    "ServerInfo",
    "UnsupportedError",
    "connect",
]
