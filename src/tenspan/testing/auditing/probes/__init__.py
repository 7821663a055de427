"""The probes, in the order in which they are sent and judged. Each may rely on earlier ones."""

from collections.abc import Callable
from typing import NamedTuple

from tenspan.testing.auditing.case import Case
from tenspan.testing.auditing.findings import Outcome
from tenspan.testing.auditing.probes import batch, cache, length, sampling, short, stop, template
from tenspan.testing.auditing.session import Session


class Probe(NamedTuple):
    """Sending needs no reference where it can do without, so that replies can be judged later."""

    send: Callable[[Session], None]
    judge: Callable[[Case], Outcome]
    needs_model: bool = True


PROBES = {
    "prose": Probe(short.send_prose, short.judge_prose),
    "copy": Probe(short.send_copy, short.judge_copy),
    "length": Probe(length.send, length.judge),
    "cache": Probe(cache.send, cache.judge, needs_model=False),
    "batch": Probe(batch.send, batch.judge, needs_model=False),
    "sampling": Probe(sampling.send, sampling.judge, needs_model=False),
    "template": Probe(template.send, template.judge),
    "stop": Probe(stop.send, stop.judge),
}
