from typing import Self, final

@final
class MemoryFile:
    @property
    def descriptor(self) -> int: ...

@final
class SharedPages:
    locked: bool
    def __new__(cls, descriptor: int, size: int, writable: bool) -> Self: ...
    @property
    def address(self) -> int: ...
    def unmap(self) -> None: ...
