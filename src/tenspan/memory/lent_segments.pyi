from typing import final

from tenspan._core.pool import BlockPool
from tenspan.memory.arena import Arena

def keep_forever(thing: object) -> None: ...

@final
class Lender:
    def __new__(cls, pool: BlockPool, arena: Arena) -> Lender: ...
    @property
    def functions(self) -> tuple[int, int]: ...
