from types import EllipsisType
from typing import final

from typing_extensions import disjoint_base

from tenspan._core.device import Device

@disjoint_base
class Resource:
    def release(self) -> int: ...

@final
class Retired: ...

def collect(wait_on: Device | EllipsisType | None = None) -> int: ...
