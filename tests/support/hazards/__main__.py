"""Runs every trial, and prints each hazard's number of trials and its faults, as JSON.

Usage: python -m tests.support.hazards {short,long} HAZARD...
"""

import contextlib
import faulthandler
import functools
import gc
import io
import itertools
import json
import pickle
import sys
import traceback

import tenspan as ts
from tests.support.hazards import scenes, steps
from tests.support.hazards.scenes import Scene, plain

IS_LONG = sys.argv[1] == "long"
READS = scenes.VIEWS | scenes.EXPORTS | scenes.TORCH_EXPORTS | scenes.WORK
STORAGES = (*scenes.OWN, *scenes.IMPORTED, Scene.torch_view)
# What Python and NumPy raise for some failed allocations, or make a parser take them for.
MISREPORTS = (SystemError, RuntimeError, TypeError, ValueError, pickle.PicklingError)

swallowed = []


def prepared(storage):
    scene = Scene()
    storage(scene)
    return scene


def state(scene):
    source = getattr(scene.t, "_source", None)
    assert source is None or plain(source) == plain(scene.t), "a TorchView left its torch tensor"
    return plain(scene.t)


def assert_nothing_left(scene):
    scene.t = scene.spare = None
    gc.collect()
    scene.pool.trim()
    assert scene.owner() is None, "the owner is still held"
    assert scene.pool.stats()[:2] == (0, 0), "the pool still counts it"
    due = [scene.address] * scene.lent
    # Calling a deleter takes memory too, and then its failure is reported.
    was_called = scene.returns == due or (not scene.returns and MemoryError in swallowed)
    assert was_called, "a wrong number of deletions"


def release_leaked_arguments(result):
    """Python 3.11 leaks the arguments of a function whose closure it cannot allocate."""
    entries = traceback.walk_tb(result.__traceback__) if isinstance(result, MemoryError) else ()
    files = [frame.f_code.co_filename for frame, _ in entries]
    if not (files and files[-1].endswith(".py")):
        return
    for leaked in gc.get_objects():
        if isinstance(leaked, ts.Tensor):
            leaked.release()
        elif isinstance(leaked, io.FileIO):
            leaked.close()


def is_caused_by(error, kinds):
    return error is not None and (
        isinstance(error, kinds) or is_caused_by(error.__context__, kinds)
    )


def failing_call(inject, errors, storage, call):
    """The call gives its result or one of `errors`, and takes effect wholly or not at all."""
    scene = prepared(storage)
    before = state(scene)
    expected = plain(steps.outcome(functools.partial(call, scene.t)))
    after = state(scene)

    def trial(step):
        scene = prepared(storage)
        result, reached = inject(step, functools.partial(call, scene.t))
        if plain(result) == expected:
            assert state(scene) == after, "no effect"
        else:
            assert isinstance(result, BaseException), "a wrong result"
            assert is_caused_by(result, errors), repr(result)
            # Ctrl-C can come just after the change.
            assert state(scene) in (before, after if errors is KeyboardInterrupt else before)
        if errors is KeyboardInterrupt and scene.lent and call in READS.values():
            assert_error_holds_no_view(scene, result)
        release_leaked_arguments(result)
        del result
        assert_nothing_left(scene)
        return reached

    return trial


def assert_error_holds_no_view(scene, error):
    """The interactive prompt keeps the last one."""
    if isinstance(error, KeyboardInterrupt):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals["__name__"].startswith("tenspan"):
                frame.clear()
        scene.t.release()
        assert scene.returns, "the error holds a view"


def failing_life(inject, errors, storage):
    """From making a tensor to dropping it."""

    def live(scene):
        storage(scene)
        scene.t = None

    live(Scene())

    def trial(step):
        scene = Scene()
        result, reached = inject(step, functools.partial(live, scene))
        assert result is None or is_caused_by(result, errors), repr(result)
        release_leaked_arguments(result)
        del result
        assert_nothing_left(scene)
        return reached

    return trial


def failures(inject, errors, storages=STORAGES):
    for storage in storages:
        yield storage.__name__, functools.partial(failing_life, inject, errors, storage)
        calls = scenes.CHANGES | (READS if IS_LONG or storage is Scene.wrapped else {})
        if storage is Scene.wrapped:
            calls |= {name: call for name, call in scenes.FILES.items() if IS_LONG or "npy" in name}
        for name, call in calls.items():
            make = functools.partial(failing_call, inject, errors, storage, call)
            yield f"{storage.__name__}: {name}", make


def interrupt():
    raise KeyboardInterrupt


def grow(t):
    with contextlib.suppress(BufferError, ts.CapacityError):
        t.resize((40, 32))
        t[32:] = 0


MEDDLING = {"release": ts.Tensor.release, "shrink": lambda t: t.resize(7), "grow": grow}


def disturbed_call(inject, storage, call, meddle):
    """The call sees the tensor as it was before the other thread's change, or after it."""
    allowed = []
    for meddles_first in (False, True):
        scene = prepared(storage)
        if meddles_first:
            steps.outcome(functools.partial(meddle, scene.t))
        allowed.append(plain(steps.outcome(functools.partial(call, scene.t))))

    def trial(step):
        scene = prepared(storage)
        act = functools.partial(steps.outcome, functools.partial(meddle, scene.t))
        result, reached = inject(step, functools.partial(call, scene.t), act)
        if call in scenes.CHANGES.values():  # two writers race, but within the rules
            assert (
                result is None or result is scene.t or plain(result) in [*allowed, BufferError]
            ), repr(result)
            plain(scene.t)
        else:
            assert plain(result) in allowed, repr(result)[:200]
        del act, result
        assert_nothing_left(scene)
        return reached

    return trial


def viewed_while_growing(inject, storage):
    """Either the growth is refused, or the view is of the new memory."""

    def trial(step):
        t, views = prepared(storage).t, []
        grow = functools.partial(scenes.CHANGES["grow"], t)
        _, reached = inject(step, grow, lambda: views.append(t[:]))
        assert all(view.ptr == t.ptr for view in views), "the memory moved under a view"
        return reached

    return trial


def disturbances(inject):
    for storage in (Scene.allocated, Scene.shared):
        make = functools.partial(viewed_while_growing, inject, storage)
        yield f"{storage.__name__}: a view during growth", make
    for storage in STORAGES if IS_LONG else (Scene.allocated, Scene.growing, Scene.torch_view):
        calls = scenes.CHANGES | (READS if IS_LONG or storage is Scene.allocated else {})
        if IS_LONG:
            calls |= {"repr": repr, "save": scenes.FILES["save safetensors"]}
        for (name, call), (other, meddle) in itertools.product(calls.items(), MEDDLING.items()):
            make = functools.partial(disturbed_call, inject, storage, call, meddle)
            yield f"{storage.__name__}: {other} during {name}", make


HAZARDS = {
    # torch crashes by itself in some of the calls that resize a TorchView.
    "python memory": failures(
        steps.without_python_memory, (MemoryError, *MISREPORTS), STORAGES[:-1]
    ),
    "system memory": failures(steps.without_system_memory, MemoryError),
    "ctrl-c": failures(functools.partial(steps.at_a_switch, act=interrupt), KeyboardInterrupt),
    "another thread": disturbances(steps.at_a_switch),
    "a finaliser": disturbances(steps.at_a_collection),
}


def run(cases):
    trials, faults = 0, []
    for name, make in cases:
        print(name, file=sys.stderr)  # in case of a crash
        trial = make()
        gc.collect()
        before = scenes.resources()
        try:
            for step in itertools.count():
                swallowed.clear()
                if not trial(step):
                    break
                trials += 1
            gc.collect()
            assert scenes.resources() == before, f"{before} became {scenes.resources()}"
        except AssertionError as error:
            faults.append(f"{name}, step {step}: {error}")
    return {"trials": trials, "faults": faults}


faulthandler.enable()
sys.unraisablehook = lambda details: swallowed.append(details.exc_type)
gc.disable()
gc.collect()
gc.freeze()
print(json.dumps({name: run(HAZARDS[name]) for name in sys.argv[2:]}))
