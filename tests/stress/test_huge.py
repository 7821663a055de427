"""More than 2³¹ elements in each operation, with marks on both sides of where 32 bits end.

Untouched pages cost nothing to read. Operations that write gigabytes take seconds on a CPU, so
there they run only with `--hypothesis-profile long`.
"""

import io
import pickle

import numpy as np
import pytest
import torch

import tenspan as ts
from tests.support.long_runs import is_long

WIDTH = 1 << 16
ROWS = (1 << 15) + 2
SIZE = ROWS * WIDTH
MARKS = {5: 1, 2**31 - 1: 2, 2**31: 3, SIZE - 1: 4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def huge(request):
    t = ts.zeros(SIZE, "uint8", device=request.param)
    for position, value in MARKS.items():
        t[position] = value
    yield t
    t.release()
    ts.trim()


def require_time(config, on_cpu):
    if on_cpu and not is_long(config):
        pytest.skip("takes seconds; run it with --hypothesis-profile long")


def marks(t):
    """The elements that are not zero, by flat position, as NumPy finds them."""
    flat = t.to_numpy(copy=t.device.kind == "cuda").reshape(-1).view("uint8")
    rows = np.flatnonzero(flat.view("uint64").reshape(-1, WIDTH // 8).max(axis=1))
    positions = [
        row * WIDTH + i for row in rows for i in np.flatnonzero(flat[row * WIDTH :][:WIDTH])
    ]
    return {int(position): int(flat[position]) for position in positions}


def test_views_reach_every_element(huge):
    rows = huge.reshape(-1, WIDTH)
    assert (len(huge), huge.nbytes, huge.capacity, rows.flatten().size) == (SIZE,) * 4
    assert huge.slice(2**31 - 1, 2).tolist() == [2, 3]
    assert rows.slice((ROWS - 1, WIDTH - 1)).tolist() == [4]
    assert rows.permute(1, 0)[0, ROWS - 2].item() == 3
    assert huge[::-1][SIZE - 6].item() == 1
    assert huge.unsqueeze(0).broadcast_to((3, SIZE))[2, -1].item() == 4
    assert huge.view("uint4")[2**32 : 2**32 + 2].tolist() == [3, 0]
    assert huge.view("int16")[2**30].item() == 3
    assert "0, 0, 4]" in repr(huge)
    huge[2**31 - 1 :: WIDTH * 2].dump(file := io.StringIO())
    assert file.getvalue().endswith("(2, 4)\n")
    assert marks(huge) == MARKS


def test_hand_offs_keep_the_size(huge):
    exports = [huge.to_torch(), torch.from_dlpack(huge)]
    if huge.device.kind == "cpu":
        exports += [huge.to_numpy(), np.from_dlpack(huge), memoryview(huge)]
    for export in exports:
        assert (len(export), int(export[-1])) == (SIZE, 4)
        assert (ts.asarray(export).shape, ts.asarray(export)[2**31].item()) == ((SIZE,), 3)
    huge[0].item()  # from_blob cannot see the writes
    assert ts.from_blob(huge.ptr, SIZE, "uint8")[-1].item() == 4
    assert ts.from_blob(huge.ptr, 2, "uint8", strides=(2**31,)).tolist() == [0, 3]


def test_compare_names_far_positions(huge, pytestconfig):
    require_time(pytestconfig, huge.device.kind == "cpu")
    zeros = ts.zeros((1, 1), "uint8", device=huge.device).broadcast_to((ROWS, WIDTH))
    result = ts.compare(huge.reshape(ROWS, WIDTH), zeros)
    assert result.first_mismatches == [divmod(position, WIDTH) for position in MARKS]
    assert (result.count, result.max_abs_index) == (SIZE, (ROWS - 1, WIDTH - 1))


def test_blocks_are_found_far_into_a_cache(huge):
    rows = huge.reshape(ROWS, WIDTH)
    ts.copy_blocks(rows, rows, [ROWS - 2], [0])
    ts.copy_blocks(rows, rows, [1], [ROWS - 1])
    assert marks(huge) == {5: 1, 2 * WIDTH - 1: 4, 2**31 - 1: 2, 2**31 + 5: 1, SIZE - 1: 4}


def test_growth_in_place(huge):
    t = ts.full(8, 7, "uint8", device=huge.device, max_size=SIZE)
    t.resize(SIZE)
    t[-1] = 9
    assert (t[7].item(), t[-1].item(), t.capacity) == (7, 9, SIZE)


def grown(t, folder):
    t.resize(SIZE + WIDTH)
    t[SIZE:] = 0
    return t, MARKS


def transposed(t, folder):
    moved = {p % WIDTH * ROWS + p // WIDTH: value for p, value in MARKS.items()}
    return t.reshape(1, ROWS, 1, WIDTH).to_layout("NHWC"), moved


def shifted(t, folder):
    t[1:] = t[:-1]
    return t, {p + 1: value for p, value in MARKS.items() if p + 1 < SIZE}


def filled(t, folder):
    ones = t.fill(1)[::-1]
    assert ts.compare(ones, t[:1].broadcast_to(SIZE)).ok
    assert t[0].item() == t[-1].item() == 1
    t[1:-1] = 0
    return t, {0: 1, SIZE - 1: 1}


def through(suffix):
    def save_and_load(t, folder):
        path = folder / f"huge.{suffix}"
        ts.save(path, t if suffix == "npy" else {"t": t})
        loaded = ts.load(path, device=t.device)
        path.unlink()
        return loaded if suffix == "npy" else loaded["t"], MARKS

    return save_and_load


BULK = {
    "copy": lambda t, _: (t.copy(), MARKS),
    "reversed": lambda t, _: (t[::-1].contiguous(), {SIZE - 1 - p: v for p, v in MARKS.items()}),
    "cast": lambda t, _: (t.astype("float8_e4m3fn").astype("int8"), MARKS),
    "packed": lambda t, _: (t.astype("uint4").astype("uint8"), MARKS),
    "pow": lambda t, _: (t**2, {position: value**2 for position, value in MARKS.items()}),
    "transposed": transposed,
    "overlapping": shifted,
    "fill": filled,
    "resize": grown,
}
SLOW_EVERYWHERE = {
    "pickle": lambda t, _: (pickle.loads(pickle.dumps(t)), MARKS),
    **{suffix: through(suffix) for suffix in ("npy", "npz", "safetensors")},
}


@pytest.mark.parametrize("name", BULK | SLOW_EVERYWHERE)
def test_bulk_work_reaches_every_element(huge, name, tmp_path, pytestconfig):
    require_time(pytestconfig, huge.device.kind == "cpu" or name in SLOW_EVERYWHERE)
    result, expected = (BULK | SLOW_EVERYWHERE)[name](huge, tmp_path)
    assert marks(result) == expected


def test_logits_are_judged_in_far_rows(huge, pytestconfig):
    require_time(pytestconfig, huge.device.kind == "cpu")
    logits = huge.view("float8_e4m3fn").reshape(ROWS, WIDTH)
    result = ts.compare_logits(logits, logits[1].broadcast_to(logits.shape), atol=0, rtol=0)
    assert result.first_mismatches == [divmod(position, WIDTH) for position in MARKS]
    assert np.flatnonzero(~result.top1_equal).tolist() == [0, ROWS - 3, ROWS - 1]
