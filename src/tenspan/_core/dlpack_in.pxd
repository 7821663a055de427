from tenspan._core.device cimport Device
from tenspan._core.dlpack_abi cimport DLTensor, ExchangeTable, Versioned
from tenspan._core.dtype cimport DType
from tenspan._core.geometry cimport Geometry
from tenspan._core.handle cimport Handle


cdef DType read_tensor(DLTensor* tensor, Geometry* g, char** start, char** stop)
cdef Device read_device(DLTensor* tensor, char* start, char* stop)
cdef Handle import_versioned(Versioned* managed, object owner)
cpdef Handle from_capsule(object capsule, object owner=*)
cdef ExchangeTable* table_of(object cls) except? NULL
cdef Handle view_versioned(Versioned* managed)
cdef void take_over(Handle view, Versioned* managed) noexcept
