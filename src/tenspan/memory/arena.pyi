from typing import final

from tenspan._core.device import Device

@final
class Arena:
    def __new__(cls, device: Device) -> Arena: ...
