"""The ways in which a request can end without a reply. Their messages are safe to print."""


class ServerError(OSError):
    """The server could not be reached, or did not give a usable reply."""

    def __init__(self, message: str, curl: str | None = None) -> None:
        super().__init__(message)
        self.curl = curl


class UnsupportedError(ServerError):
    """The server cannot do what was asked, though other requests may still work."""


class PromptTooLongError(UnsupportedError):
    """The prompt and its new tokens do not fit in the server's context."""


class StatusError(ServerError):
    """The server answered with an HTTP status other than success."""

    def __init__(self, message: str, curl: str, status: int, said: str) -> None:
        super().__init__(message, curl)
        self.status, self.said = status, said

    @property
    def is_refusal(self) -> bool:
        """Whether the server objects to this request, and so might take another."""
        return self.status in (400, 404, 405, 413, 415, 422, 501)
