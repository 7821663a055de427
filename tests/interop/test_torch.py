import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan._core.dtype import ALL
from tests.support.common import run_python
from tests.support.memory import Lender


@pytest.mark.parametrize("name", [dtype.name for dtype in ALL if dtype.bits > 4])
def test_every_dtype_is_shared_both_ways(device, name):
    t = ts.full((3, 4), 1, name, device=device)[1:, ::2]
    x = t.to_torch()
    assert (x.data_ptr(), x.stride(), x.dtype) == (t.ptr, t.strides, getattr(torch, name))
    assert x.is_cuda == (device in ("cuda", "managed"))
    back = ts.asarray(x)
    assert (back.ptr, back.strides, back.dtype) == (t.ptr, t.strides, t.dtype)


def test_a_write_shows_on_both_sides(device):
    t = ts.full(4, 1, "bfloat16", device=device)
    x = t.to_torch()
    x.mul_(2)
    assert t.tolist() == [2] * 4
    t[1] = 5
    assert x.tolist() == [2, 5, 2, 2]


def test_bfloat16_passes_between_torch_and_numpy():
    x = torch.ones(2, dtype=torch.bfloat16)
    array = ts.asarray(x).to_numpy()
    assert (array.dtype, array.ctypes.data) == (ml_dtypes.bfloat16, x.data_ptr())
    assert ts.asarray(array).to_torch().data_ptr() == x.data_ptr()


def test_float4_counts_pairs_in_torch(device):
    t = ts.asarray([[0.5, 1, 1.5, 2], [3, 4, 6, -6]], "float4_e2m1fn", device=device)
    x = t.to_torch()
    assert (x.shape, x.dtype, x.data_ptr()) == ((2, 2), torch.float4_e2m1fn_x2, t.ptr)
    assert x.view(torch.uint8).tolist() == [[0x21, 0x43], [0x65, 0xF7]]
    assert ts.asarray(x).tolist() == t.tolist()
    for refused in (t[:, :3], t[:, ::2], t.view("int4")):
        with pytest.raises(BufferError, match="torch"):
            refused.to_torch()


@pytest.mark.gpu
def test_pinned_memory_stays_pinned():
    assert ts.zeros(4, device="pinned").to_torch().is_pinned()
    x = torch.ones(4).pin_memory()
    assert (ts.asarray(x).device.kind, ts.asarray(x).ptr) == ("pinned", x.data_ptr())


def test_negative_strides_are_refused_before_torch_aborts(device):
    t = ts.asarray(np.arange(4.0), device=device)[::-1]
    for share in (ts.Tensor.to_torch, torch.from_dlpack):
        with pytest.raises(BufferError, match=r"\(-1,\).*copy=True"):
            share(t)
    assert t.to_torch(copy=True).tolist() == [3, 2, 1, 0]
    assert t.reshape(2, 2)[:1, :1].to_torch().tolist() == [[3]]


def test_read_only_needs_consent(device):
    t = ts.zeros(3, device=device).as_readonly()
    with pytest.raises(BufferError, match="readonly_ok=True"):
        t.to_torch()
    assert t.to_torch(readonly_ok=True).data_ptr() == t.ptr
    t.to_torch(copy=True).add_(1)
    assert t.tolist() == [0] * 3


@pytest.mark.gpu
def test_a_misaligned_gpu_tensor_works_here_and_is_not_handed_on():
    t = ts.zeros(9, "uint8", device="cuda")[1:].view("float32").fill(1.5)
    with pytest.raises(BufferError, match="alignment"):
        t.to_torch()
    assert t.to_torch(copy=True).tolist() == t.tolist() == [1.5, 1.5]


def test_a_refused_export_does_not_hold_the_memory():
    lender = Lender()
    with pytest.raises(BufferError):
        lender.wrap(readonly=True).to_torch()
    gc.collect()
    assert lender.freed == [lender.ptr]


def test_a_tensor_comes_in_detached():
    x = torch.nn.Parameter(torch.ones(2))
    for source in (x, x * 2):
        assert ts.asarray(source).ptr == source.data_ptr()
        assert not ts.asarray(source).to_torch().requires_grad


@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag])
def test_a_lazy_sign_is_not_lost(lazy):
    x = lazy(torch.tensor([1 + 2j, 3 - 4j]))
    with pytest.raises(BufferError, match="copy=True"):
        ts.asarray(x)
    assert ts.asarray(x, copy=True).tolist() == x.resolve_conj().resolve_neg().tolist()


def freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    return x


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [freed, fake, lambda: torch.ones(2, device="meta"), lambda: torch.eye(2).to_sparse()]
)
def test_a_tensor_without_plain_memory_is_refused(make):
    with pytest.raises(BufferError):
        ts.asarray(make())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    return torch.arange(1000.0, device=request.param)


def test_the_import_outlives_what_torch_points_at(x):
    t = ts.asarray(x)
    x.set_()
    torch.full((1000,), -1.0, device=x.device)
    assert t.tolist() == list(range(1000))


@pytest.mark.parametrize(
    "move", [lambda x: x.resize_(1 << 20), lambda x: x.untyped_storage().resize_(0)]
)
def test_moved_memory_is_an_error_and_not_a_crash(x, move):
    t = ts.asarray(x)[10:]
    move(x)
    for use in [
        t.tolist,
        t.copy,
        t.to_torch,
        t.__dlpack__,
        lambda: t.__dlpack__(stream=-1 if x.is_cuda else None),
        lambda: t.fill(0),
        lambda: repr(t),
        lambda: ts.compare(t, t),
        lambda: ts.data_ptr(t),
        lambda: t.__cuda_array_interface__ if x.is_cuda else memoryview(t),
    ]:
        with pytest.raises(BufferError, match="moved or freed"):
            use()


def test_a_torch_without_the_c_table_works_too():
    code = """
        import torch, tenspan as ts
        torch.Tensor.__dlpack_c_exchange_api__ = None
        x = torch.ones(2, 3, requires_grad=True).T
        y = ts.asarray(x).to_torch()
        print(y.data_ptr() == x.data_ptr(), y.stride())
    """
    assert run_python(code) == "True (1, 3)"


@pytest.mark.parametrize("stride", [1, 5, 2**23 - 1, 2**23])
def test_a_storage_shrunk_by_one_byte_is_noticed(stride):
    x = torch.zeros(2 * stride + 4, dtype=torch.uint8).as_strided((3, 2), (stride, 3))
    t = ts.asarray(x)
    assert t.tolist() == [[0, 0]] * 3
    assert t._span == (x.data_ptr(), x.data_ptr() + x.untyped_storage().nbytes())
    x.untyped_storage().resize_(2 * stride + 3)
    with pytest.raises(BufferError, match="moved or freed"):
        t.tolist()
