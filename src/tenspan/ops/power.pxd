from tenspan._core.handle cimport Handle


cpdef Handle power(Handle t, exponent, stream=*)
