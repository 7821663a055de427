"""The two collectives that a sharded comparison needs, from torch.distributed or from mpi4py."""

import sys
from typing import Any, Protocol, TypeVar

from tenspan._core.handle import Handle
from tenspan.interop.with_numpy import to_numpy
from tenspan.interop.with_torch import to_torch

T = TypeVar("T")


class Ranks(Protocol):
    rank: int
    size: int
    device: str  # where `add_up` takes its tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""

    def add_up(self, t: Handle, root: int) -> None:
        """Leaves the sum of every rank's `t` in `root`'s. The others' hold anything afterwards."""


class _TorchRanks:
    def __init__(self, distributed: Any, group: Any) -> None:
        self._distributed, self._group = distributed, group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self.device = "cpu"
        if "cpu:" not in distributed.get_backend_config(group):  # NCCL alone
            self.device = f"cuda:{sys.modules['torch'].cuda.current_device()}"

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._distributed.all_gather_object(values, value, group=self._group)
        return values

    def add_up(self, t: Handle, root: int) -> None:
        root_in_world = self._distributed.get_global_rank(self._group, root)
        self._distributed.reduce(to_torch(t), root_in_world, group=self._group)


class _MpiRanks:
    device = "cpu"  # not every MPI takes GPU memory

    def __init__(self, mpi: Any, communicator: Any) -> None:
        if communicator == mpi.COMM_NULL or communicator.Is_inter():
            raise ValueError("group must be an intracommunicator that this process belongs to")
        self._in_place, self._communicator = mpi.IN_PLACE, communicator
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()

    def gather(self, value: T) -> list[T]:
        return list(self._communicator.allgather(value))

    def add_up(self, t: Handle, root: int) -> None:
        array = to_numpy(t)
        buffers = (self._in_place, array) if self.rank == root else (array, None)
        self._communicator.Reduce(*buffers, root=root)


def ranks_of(group: object) -> Ranks:
    """Neither library is imported here: whoever has a group has done that."""
    mpi, distributed = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi is not None and isinstance(group, mpi.Comm):
        return _MpiRanks(mpi, group)
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        if group is None or isinstance(group, distributed.ProcessGroup):
            return _TorchRanks(distributed, distributed.group.WORLD if group is None else group)
        if group is distributed.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not in the group; call only on the group's ranks")
    if group is None:
        raise ValueError(
            "there is no default group: call torch.distributed.init_process_group first, or pass "
            "an mpi4py communicator as group"
        )
    raise TypeError(
        "group must be a torch.distributed process group or an mpi4py communicator, "
        f"not {type(group).__name__}"
    )
