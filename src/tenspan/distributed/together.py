"""Steps that every rank takes, so that one rank's failure leaves none of the others waiting."""

import pickle
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tenspan.distributed.ranks import Ranks

T = TypeVar("T")


class _Failure(NamedTuple):
    pickled: bytes
    text: str  # for an exception that does not survive pickling


def on_every_rank(ranks: Ranks, step: Callable[[], T]) -> list[T]:
    """Each rank's result of `step`. If it raised on any, all raise the lowest one's error."""
    outcome: T | _Failure
    own_error = None
    try:
        outcome = step()
    except BaseException as error:
        outcome, own_error = _describe(error), error
    results = []
    for rank, result in enumerate(ranks.gather(outcome)):
        if isinstance(result, _Failure):
            raised = own_error if own_error is not None and rank == ranks.rank else _rebuild(result)
            raised.add_note(f"raised on rank {rank} of {ranks.size}")
            raise raised
        results.append(result)
    return results


def _describe(error: BaseException) -> _Failure:
    text = f"{type(error).__name__}: {error}"
    try:
        return _Failure(pickle.dumps(error), text)
    except Exception:
        return _Failure(b"", text)


def _rebuild(failure: _Failure) -> BaseException:
    try:
        error: BaseException = pickle.loads(failure.pickled)
    except Exception:
        return RuntimeError(failure.text)
    return error
