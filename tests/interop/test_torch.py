import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import tenspan as ts
from tenspan._core.dtype import ALL
from tenspan.interop.torch_negation import calls_torch_directly
from tests.support.common import run_python
from tests.support.memory import Lender


def torch_has(name):
    return pytest.mark.skipif(not hasattr(torch, name), reason=f"this torch has no {name}")


WHOLE_BYTES = [pytest.param(d.name, marks=torch_has(d.name)) for d in ALL if d.bits > 4]


@pytest.mark.parametrize("name", WHOLE_BYTES)
def test_every_dtype_is_shared_both_ways(device, name):
    t = ts.full((3, 4), 1, name, device=device)[1:, ::2]
    x = t.to_torch()
    assert (x.data_ptr(), x.stride(), x.dtype) == (t.ptr, t.strides, getattr(torch, name))
    assert x.is_cuda == (device in ("cuda", "managed"))
    back = ts.asarray(x)
    assert (back.ptr, back.strides, back.dtype) == (t.ptr, t.strides, t.dtype)


@pytest.mark.parametrize("name", WHOLE_BYTES)
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1), (3, 4)])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_every_dtype_keeps_its_values(device, name, shape):
    powers = 2.0 ** (np.arange(np.prod(shape)) % 4).reshape(shape)
    x = torch.tensor(powers).to(getattr(torch, name))
    expected = x.to(torch.float64).tolist()
    t = ts.asarray(x, device=device, copy=True)
    assert (t.dtype.name, t.tolist()) == (name, expected)
    for back in (t.to_torch(), t.to_torch(copy=True)):
        assert (back.shape, back.cpu().to(torch.float64).tolist()) == (shape, expected)


def test_torch_can_import_by_itself():
    t = ts.asarray(np.arange(6.0).reshape(2, 3))[:, 1:]
    x = torch.from_dlpack(t)
    assert (x.data_ptr(), x.tolist()) == (t.ptr, [[1, 2], [4, 5]])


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


@torch_has("float4_e2m1fn_x2")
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


def test_the_negation_flag_is_read_without_a_python_call():
    """If this fails, torch has changed its C++ side. Imports are then still right, but slower."""
    ts.asarray(torch.ones(1))
    assert calls_torch_directly() == (torch.__version__ >= "2.10")  # older tensors differ in layout


def freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [freed, lambda: torch.ones(2, device="meta"), lambda: torch.eye(2).to_sparse()]
)
def test_a_tensor_without_plain_memory_is_refused(make):
    with pytest.raises(BufferError):
        ts.asarray(make())


def fake(start):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)[start:]


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch.utils._mode_utils.no_dispatch():
            return function(*args, **kwargs or {})


def wrapper(start):
    return torch.Tensor._make_wrapper_subclass(Subclass, (4,), (1,), start)


def collective_result():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(torch.ones(4))


def jagged():
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fake(0), "FakeTensor is fake"),
        (lambda: fake(1), "FakeTensor is fake"),
        (lambda: wrapper(0), "Subclass has no memory of its own; pass the plain tensor"),
        (lambda: wrapper(1), "Subclass has no memory of its own; pass the plain tensor"),
        (collective_result, r"call wait\(\)"),
        (jagged, r"call values\(\)"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0), "to_tensor"),
        (lambda: torch.nn.Parameter(freed()), "freed|storage of size 0"),
    ],
)
def test_a_subclass_without_memory_is_refused_with_its_remedy(make, message):
    x = make()
    for use in (ts.asarray, ts.TorchView, lambda x: ts.compare(x, x)):
        with pytest.raises(BufferError, match=message):
            use(x)


def test_a_subclass_with_memory_is_shared():
    x = torch.arange(4.0)[1:]
    t = ts.asarray(torch.Tensor._make_subclass(Subclass, x))
    assert (t.ptr, t.tolist()) == (x.data_ptr(), [1, 2, 3])


def test_a_dtensor_names_to_local():
    code = """
        import pytest, torch, torch.distributed as distributed, tenspan as ts
        from torch.distributed._tensor import DTensor, Shard, init_device_mesh
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        x = DTensor.from_local(torch.arange(4.0), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(BufferError, match=r"DTensor has no memory .* to_local\\(\\)"):
            ts.asarray(x)
        print(ts.asarray(x.to_local()).tolist())
        distributed.destroy_process_group()
    """
    assert run_python(code, GLOO_SOCKET_IFNAME="lo").endswith("[0.0, 1.0, 2.0, 3.0]")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(2, dtype=torch.complex32),
        lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
        lambda: torch.quantize_per_tensor(torch.zeros(2), 1, 0, torch.qint8),
    ],
)
@pytest.mark.parametrize("copy", [None, True])
def test_a_dtype_that_tenspan_lacks_is_refused(make, copy):
    with pytest.raises(BufferError):
        ts.asarray(make(), copy=copy)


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
        x = torch.tensor([1, 2, 3]).to(torch.float8_e4m3fn)[::2]
        y = ts.asarray(x).to_torch()
        print(y.data_ptr() == x.data_ptr(), y.dtype, ts.asarray(x).tolist())
        vars(torch).pop("float8_e8m0fnu", None)
        try:
            ts.full(2, 1, "float8_e8m0fnu").to_torch(copy=True)
        except BufferError as error:
            print(error)
    """
    plain, narrow, lacking = run_python(code).splitlines()
    assert (plain, narrow) == ("True (1, 3)", "True torch.float8_e4m3fn [1.0, 3.0]")
    assert f"its version {torch.__version__} has no float8_e8m0fnu" in lacking


@pytest.mark.parametrize("stride", [1, 5, 2**23 - 1, 2**23])
def test_a_storage_shrunk_by_one_byte_is_noticed(stride):
    x = torch.zeros(2 * stride + 4, dtype=torch.uint8).as_strided((3, 2), (stride, 3))
    t = ts.asarray(x)
    assert t.tolist() == [[0, 0]] * 3
    assert t._span == (x.data_ptr(), x.data_ptr() + x.untyped_storage().nbytes())
    x.untyped_storage().resize_(2 * stride + 3)
    with pytest.raises(BufferError, match="moved or freed"):
        t.tolist()
