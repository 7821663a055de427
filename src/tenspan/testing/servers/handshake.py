"""Finding out, by requests for one token, how much of OpenAI's protocol a server speaks."""

from tenspan.testing.servers.client import BASE_SECONDS, Link
from tenspan.testing.servers.errors import ServerError, StatusError
from tenspan.testing.servers.messages import Request
from tenspan.testing.servers.openai import PLAIN, Chat, Completions, Dialect, Terms

# vLLM allows 20 by default, and OpenAI's completions 5.
_LOG_PROB_COUNTS = (20, 10, 5, 1)
_IDS, _TEXT = [5, 6, 7], "The river"
_MOST_FAILURES = 3


def negotiate(link: Link, own: Dialect) -> Completions:
    """The first that the server takes of ids, text and chat, in its `own` way or else plain."""
    trials = _Trials(link)
    for form, takes_ids in (Completions, True), (Completions, False), (Chat, False):
        for dialect in (own, PLAIN):
            if terms := trials.agreed(form, Terms(dialect, takes_ids, 0)):
                return form(link, terms)
    raise trials.verdict()


class _Trials:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._errors: list[StatusError] = []

    def agreed(self, form: type[Completions], terms: Terms) -> Terms | None:
        def tried(count: int) -> Terms | None:
            return self._tried(form, terms._replace(most_log_probs=count))

        most, *fewer = _LOG_PROB_COUNTS
        if found := tried(most):
            return found
        if without := tried(0):
            return next(filter(None, map(tried, fewer)), without)
        return None

    def verdict(self) -> ServerError:
        """A missing endpoint tells less than any other refusal, and the last is the plainest."""
        telling = [error for error in self._errors if error.status not in (404, 405, 501)]
        last = (telling or self._errors)[-1]
        return ServerError(f"the server refuses every request for a token: {last}", last.curl)

    def _tried(self, form: type[Completions], terms: Terms) -> Terms | None:
        client, prompt = form(self._link, terms), _IDS if terms.takes_ids else _TEXT
        request = Request(prompt, 1, top_log_probs=terms.most_log_probs, use_cache=False)
        body = client.body(request, prompt)
        try:
            reply = self._link.transport.post(client.path, body, BASE_SECONDS).json
        except StatusError as error:
            self._errors.append(error)
            # Some servers answer 500 to a field that they do not expect.
            failures = sum(each.status == 500 for each in self._errors)
            if error.is_refusal or (error.status == 500 and failures < _MOST_FAILURES):
                return None
            raise
        made = client.read(reply, request)
        # A server that reads a list of ids as text counts more tokens than a start token adds.
        if terms.takes_ids and (made.prompt_count or 0) > len(_IDS) + 1:
            return None
        # Ids in the reply show that the server read the fields that asked for them.
        first = reply["choices"][0]["logprobs"]["tokens"][0].optional_text()
        has_ids = made.tokens is not None or first.startswith("token_id:")
        is_owner = terms.dialect.owner == self._link.owner
        return terms._replace(obeys_dialect=terms.dialect is not PLAIN and (is_owner or has_ids))
