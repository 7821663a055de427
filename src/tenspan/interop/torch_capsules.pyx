"""Sharing memory with the releases of torch that have no DLPack C table.

Before 2.9 torch takes only legacy capsules, and before 2.10 its DLPack has no float8 or float4. So
every such release gets a legacy capsule, and those types travel as a view of their bytes.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_SetName

from tenspan._core.dlpack_abi cimport Legacy
from tenspan._core.dtype cimport DType

from tenspan._core.dlpack_out import to_capsule
from tenspan._core.dtype import ALL
from tenspan.interop.dlpack import plain_device
from tenspan.interop.handoff import refusal

# The types that travel as bytes, and their names in torch.
cdef dict TORCH_NAMES = {
    dtype: dtype.name + "_x2" * (dtype.bits == 4)
    for dtype in ALL
    if dtype.name.startswith(("float8", "float4"))
}
cdef dict BY_TORCH_NAME = {f"torch.{name}": dtype for dtype, name in TORCH_NAMES.items()}


cdef object describe_by_capsule(object torch, object x, DLTensor* tensor):
    """Fills in `tensor`, and returns the capsule that owns its shape and strides."""
    cdef DType narrow = BY_TORCH_NAME.get(str(x.dtype))
    x = x.detach()
    capsule = torch.utils.dlpack.to_dlpack(x if narrow is None else x.view(torch.uint8))
    tensor[0] = (<Legacy*>PyCapsule_GetPointer(capsule, b"dltensor")).tensor
    if narrow is not None:
        tensor.code, tensor.bits, tensor.lanes = narrow.dlpack_code, narrow.bits, 8 // narrow.bits
    return capsule


cdef object share_by_capsule(object torch, Handle t):
    name = TORCH_NAMES.get(t.element)
    if name is None:
        return consume(torch, t)
    if not hasattr(torch, name):
        raise refusal(
            "torch",
            f"its version {torch.__version__} has no {name}, even for a copy "
            "(upgrade it, or use astype('float32') or view('uint8'))",
        )
    return consume(torch, t.view("uint8")).view(getattr(torch, name))


cdef object consume(object torch, Handle t):
    capsule = to_capsule(t, False, plain_device(t))
    cdef Legacy* managed = <Legacy*>PyCapsule_GetPointer(capsule, b"dltensor")
    # Whether a failing torch runs the deleter depends on how far it got, so it finds none.
    deleter = managed.deleter
    managed.deleter = NULL
    try:
        x = torch.from_dlpack(capsule)
    except BaseException:
        PyCapsule_SetName(capsule, b"dltensor")  # an unused capsule releases the export itself
        raise
    managed.deleter = deleter
    return x
