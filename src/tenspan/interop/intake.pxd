from tenspan._core.handle cimport Handle


cpdef Handle operand(obj, stream=*, target=*)
