from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

from tenspan._core.device import Device

@disjoint_base
class Storage:
    @property
    def resource(self) -> Any: ...
    @property
    def owner(self) -> Any: ...
    @property
    def device(self) -> Device: ...
    def validate(self) -> int: ...

@final
class Borrowed(Storage): ...

@disjoint_base
class Export: ...

def use_lock_finder(find: Callable[[int], object]) -> None: ...
