from collections.abc import Callable
from typing import Generic, TypeVar, final

from tenspan._core.handle import Handle
from tenspan._core.stream import StreamRef
from tenspan.ops.gpu.layout import Operand

_Plan = TypeVar("_Plan")

PLANS_KEPT: int

@final
class Kernel:
    def __init__(
        self,
        function: int,
        blocks: int,
        threads: int,
        description: bytes,
        offsets: tuple[int, int] = ...,
    ) -> None: ...
    @property
    def blocks(self) -> int: ...
    def queue(self, own: bytes, first: int, second: int, stream: StreamRef) -> None: ...

@final
class Plans(Generic[_Plan]):
    def __init__(
        self, planner: Callable[[int, tuple[int, ...], Operand, Operand, int], _Plan]
    ) -> None: ...
    def find(
        self, first: Handle, second: Handle, stream: StreamRef, variant: int
    ) -> tuple[_Plan, int, int]: ...
    def write(
        self: Plans[Kernel],
        dst: Handle,
        src: Handle | None,
        stream: StreamRef,
        variant: int,
        own: bytes,
    ) -> None: ...
