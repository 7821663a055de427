from tenspan._core.frameworks cimport Frameworks
from tenspan._core.storage cimport Storage
from tenspan._core.stream cimport StreamRef


cdef int wait_on_host(Storage storage, bint writing, bint reads_now=*) except -1
cdef int hand_to_stream(
    Storage storage, StreamRef stream, Frameworks consumers, bint standing
) except -1
cdef int note_arrival(Storage storage, StreamRef stream, Frameworks source) except -1
cdef int note_write(Storage storage, StreamRef stream) except -1
cdef list framework_streams(Storage storage, int gpu)
