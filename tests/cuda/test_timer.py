import time

import pytest

import tenspan as ts


def test_the_timer_measures_the_time_between_start_and_stop():
    timer = ts.Timer()
    with pytest.raises(RuntimeError, match=r"start\(\)"):
        timer.stop()
    began = time.perf_counter()
    with timer:
        time.sleep(0.05)
    elapsed = timer.elapsed_ms
    assert 25 < elapsed <= (time.perf_counter() - began) * 1e3
    assert timer.elapsed_ms == elapsed
