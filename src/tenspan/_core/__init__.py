"""The compiled core: dtypes, devices, storage and its stream records, views, DLPack, the driver."""

import sys

# The pools and the handles rely on the GIL. A free-threaded Python turns it on when it imports the
# compiled modules, unless it was told not to.
if getattr(sys.flags, "gil", None) == 0:
    raise ImportError(
        "tenspan needs the GIL, which PYTHON_GIL=0 or -X gil=0 has turned off; "
        "start Python without that setting"
    )
