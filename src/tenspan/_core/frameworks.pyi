from tenspan._core.stream import StreamRef

TORCH: int
CUPY: int

def current_stream(framework: int, gpu: int) -> StreamRef | None: ...
def frameworks_on(stream: StreamRef) -> int: ...
