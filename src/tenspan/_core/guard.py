"""A module's lock that stays usable after a fork."""

import os
import threading


class Guard:
    """A forked child gets a new `lock`, as it lacks the thread that may have held the old one."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
