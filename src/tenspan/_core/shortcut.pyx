"""Calling a compiled function without paying for the options that the call leaves out.

Cython counts a reference to every default, which is a fifth of a `from_blob`. A shortcut takes
over the function's calls and binds plain ones itself. The rest, and so every error, go the
general way; the function keeps its signature and docstring.
"""

from tenspan._core.objects cimport vectorcall_slot

import sys

cdef list borrowed_by_signatures = []


cdef int add_shortcut(object function, Vectorcall shortcut, Signature* signature) except -1:
    code = function.__code__
    names = [sys.intern(name) for name in code.co_varnames]
    signature.positional = code.co_argcount
    signature.count = code.co_argcount + code.co_kwonlyargcount
    if signature.count > MAX_PARAMETERS or signature.positional > MAX_POSITIONAL:
        raise TypeError(f"{function.__name__} has too many parameters for a shortcut")
    defaults = list(function.__defaults__ or ())
    signature.required = signature.positional - len(defaults)
    defaults += [function.__kwdefaults__[name] for name in names[code.co_argcount:signature.count]]
    borrowed_by_signatures.append((names, defaults))
    for place, name in enumerate(names[:signature.count]):
        signature.names[place] = <PyObject*>name
    for place, default in enumerate(defaults, signature.required):
        signature.defaults[place] = <PyObject*>default
    cdef Vectorcall* slot = <Vectorcall*>vectorcall_slot(<PyObject*>function)
    signature.general, slot[0] = slot[0], shortcut
    return 0
