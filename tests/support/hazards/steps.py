"""Ways to act at the `step`th step of `call()`.

Each gives the call's result or exception, and whether the call had that many steps.
"""

import ctypes
import gc
import itertools
import sys


def outcome(call):
    try:
        return call()
    except BaseException as error:
        return error


def without_python_memory(step, call):
    import _testcapi

    probes = itertools.repeat(None, step + 1)
    _testcapi.set_nomemory(step, step + 1)
    try:
        result = call()
    except BaseException as error:
        result = error
    try:
        for _ in probes:
            object()
    except MemoryError:
        return result, False
    finally:
        _testcapi.remove_mem_hooks()
    return result, True


def without_system_memory(step, call):
    """Needs failing_malloc.c to be preloaded."""
    left = ctypes.c_long.in_dll(ctypes.CDLL(None), "requests_left")
    left.value = step
    result = outcome(call)
    reached, left.value = left.value < 0, -1
    return result, reached


def at_a_switch(step, call, act):
    """Where Python looks for signals and other threads: entering a function, or back from C."""
    steps = itertools.count()

    def watch(frame, event, argument):
        is_a_step = event in ("call", "c_return") and frame.f_code is not outcome.__code__
        if is_a_step and next(steps) == step:
            act()

    sys.setprofile(watch)
    result = outcome(call)
    sys.setprofile(None)
    return result, next(steps) > step


def at_a_collection(step, call, act):
    """Where a finaliser could run, which in Python 3.11 is inside compiled calls too."""
    steps, before, padding = itertools.count(), gc.get_threshold(), []

    def watch(phase, details):
        if phase == "stop":
            if next(steps) == step:
                act()
            padding.extend([set(), set(), set()])  # so that the next allocation is over the limit

    gc.callbacks.append(watch)
    gc.set_threshold(1, 1 << 30, 1 << 30)
    gc.enable()
    result = outcome(call)
    gc.disable()
    gc.set_threshold(*before)
    gc.callbacks.remove(watch)
    return result, next(steps) > step
