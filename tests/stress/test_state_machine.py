"""Random sequences of calls, against a model. `--hypothesis-profile long` runs many more."""

import gc

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.support.memory_machine import HostMachine, totals
from tests.support.stream_machine import GpuMachine


@pytest.fixture(autouse=True)
def collector_under_control(no_gc):
    yield
    gc.unfreeze()


def run(machine, **options):
    totals.clear()
    run_state_machine_as_test(machine, settings=settings(stateful_step_count=50, **options))
    print(dict(totals))


def test_host_memory_follows_the_model():
    run(HostMachine)


@pytest.mark.gpu
def test_gpu_memory_follows_the_model_on_several_streams():
    # A race does not recur faithfully enough to be shrunk.
    run(GpuMachine, max_examples=settings().max_examples // 2, phases=[Phase.generate])
