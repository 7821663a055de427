"""`info`, `read` and `read_into`, against NumPy's own indexing of the same arrays."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tenspan as ts
from tenspan.io import pipeline, read_ahead
from tenspan.io.gather import gather
from tests.support.common import needs
from tests.support.memory import assert_holds, read


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def written(path, **arrays):
    safetensors.numpy.save_file(arrays, path)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def test_info_reads_no_data(path):
    file = ts.load(written(path, w=numbers(512, 1024, dtype=ml_dtypes.bfloat16)))
    before = bytes_read()
    assert file.info("w") == (file.info("w").shape, ts.bfloat16) == ((512, 1024), ts.bfloat16)
    assert bytes_read() - before < 4096
    with pytest.raises(KeyError):
        file.info("x")


@pytest.mark.parametrize("index", [np.s_[64:128], np.s_[:, 4096:6144], np.s_[::4, :-1]])
def test_only_the_slice_is_read(path, index):
    array = numbers(256, 8192)
    file = ts.load(written(path, w=array))
    assert_holds(file.read("w", 0), array[0])  # This reads the modules that it imports.
    before = bytes_read()
    assert_holds(file.read("w", index), array[index])
    assert bytes_read() - before < 1.01 * array[index].nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("index", "reach"),
    [
        (np.s_[40:400], 1),
        (np.s_[:, :1024], 1),
        (np.s_[:, 10000:], 2),
        (np.s_[::2, 1000:], 1),
        (np.s_[::-1, 64:], 1.01),
    ],
)
def test_a_disk_is_asked_ahead_for_the_slice_alone(path, monkeypatch, index, reach, dtype):
    """`reach` is how much may be asked for, as a multiple of the slice, where gaps are short."""
    array = numbers(480, 20000)
    file = ts.load(written(path, w=array))
    asked, header = np.zeros(path.stat().st_size, bool), path.stat().st_size - array.nbytes

    def note(descriptor, offset, length, advice):
        assert length
        assert not asked[offset : offset + length].any()
        asked[offset : offset + length] = True

    monkeypatch.setattr(os, "posix_fadvise", note)
    monkeypatch.setattr(read_ahead, "DISK_RATE", float("inf"))
    monkeypatch.setattr(pipeline, "DIRECT_BYTES", 1 << 18)
    monkeypatch.setattr(pipeline.staging, "PIECE_BYTES", 1 << 18)
    out = np.empty(array[index].shape, dtype)
    file.read("w", index, out=out)
    assert (out == array[index]).all()
    wanted = asked[header::4].reshape(array.shape)[index]
    assert (~wanted).sum() * 4 < 2 << 18  # The first batch, of up to two pieces, gets no hint.
    assert asked.sum() <= reach * array[index].nbytes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.booleans())
def test_any_basic_index(tmp_path_factory, device, data, shape, is_cast):
    array, index = (
        numbers(*shape, dtype=np.int16),
        data.draw(basic_indices(shape, allow_newaxis=True)),
    )
    file = ts.load(
        written(tmp_path_factory.mktemp("any") / "a.safetensors", w=array), device=device
    )
    found = file.read("w", index, dtype=ts.float32 if is_cast else None)
    assert found.device.kind == device
    assert_holds(found, np.array(array[index], np.float32 if is_cast else np.int16))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_slices_of_many_tensors_in_one_pipeline(path, device, dtype):
    arrays = {
        "a": numbers(3001, 4099),
        "b": numbers(7),
        "c": numbers(5, 700, 900),
        "d": numbers(9_000_001),
    }
    indices = {"a": np.s_[::-1, 1000:], "b": (), "c": np.s_[1:, 3::2, ::3], "d": np.s_[5:]}
    targets = {
        n: (i, ts.zeros(arrays[n][i].shape, dtype, device=device)) for n, i in indices.items()
    }
    ts.load(written(path, **arrays)).read_into(targets)
    for name, (index, t) in targets.items():
        assert_holds(t, arrays[name][index].astype(dtype))


@pytest.fixture(params=[1, 2])
def threads(request, restored_limit):
    ts.set_num_threads(request.param)


def test_work_beside_a_read_may_use_the_threads_and_may_raise(path, threads):
    array = numbers(1 << 21)
    path.write_bytes(array.tobytes())
    out, size, doubles = np.zeros_like(array), array.nbytes, []

    def interrupted():
        doubles.append(ts.asarray(array).to(dtype=ts.float64))
        raise KeyboardInterrupt

    with open(path) as file, pytest.raises(KeyboardInterrupt):
        gather([(file.fileno(), 0, size, 1, size, out.ctypes.data)], False, interrupted)
    assert (out == array).all()  # No worker is left to write after the call.
    assert_holds(doubles[0], array.astype(np.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 2, 4])
def test_a_load_after_an_interrupted_one_is_whole(path, monkeypatch, threads, stage):
    file = ts.load(written(path, w=(array := numbers(40, 1 << 20))))
    out, copies = ts.zeros(array.shape, ts.float32, device="cuda"), [pipeline.copy_into] * stage

    def interrupted(*arguments):
        if not copies:
            raise KeyboardInterrupt
        copies.pop()(*arguments)

    monkeypatch.setattr(pipeline, "copy_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        file.read_into({"w": out})
    monkeypatch.undo()
    file.read_into({"w": out})
    assert_holds(out, array)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, a: np.savez_compressed(path, w=a),
        lambda path, a: np.savez(path, w=np.asfortranarray(a)),
        lambda path, a: np.savez(path, w=a.astype(">f4")),
        lambda path, a: np.savez(path, w=a),
    ],
)
def test_any_encoding(tmp_path, device, save):
    save(tmp_path / "a.npz", array := numbers(6, 10))
    found = ts.load(tmp_path / "a.npz", device=device).read("w", np.s_[1::2, 3:], dtype="int8")
    assert_holds(found, array[1::2, 3:].astype(np.int8))


@pytest.mark.parametrize(
    "index", [np.s_[..., :2, :2], np.s_[::-1, 5:, ::2, ::-2], np.s_[..., 1, :]]
)
def test_gaps_on_several_short_axes(path, device, index):
    array = numbers(700, 1000, 3, 3)
    assert_holds(ts.load(written(path, w=array), device=device).read("w", index), array[index])


def test_four_bit_elements(path):
    array = (numbers(4, 10) % 8).astype(ml_dtypes.float4_e2m1fn)
    ts.save(path, {"w": array})
    assert_holds(
        ts.load(path).read("w", np.s_[1:, 3:8], dtype="float32"), array[1:, 3:8].astype("f4")
    )


def test_out_may_be_any_strided_array(path):
    array, whole = numbers(6, 10), np.zeros((10, 12))
    file = ts.load(written(path, w=array))
    assert file.read("w", out=whole[:, ::2].T).ptr == whole.ctypes.data
    assert np.array_equal(whole[:, ::2].T, array)
    assert not whole[:, 1::2].any()
    t = ts.empty((10,))
    assert file.read("w", 2, out=t) is t
    with pytest.raises(ValueError, match="contradicts out"):
        file.read("w", 2, out=t, dtype="int8")


def test_a_state_dict_with_tied_weights_from_shards(tmp_path, device):
    torch = needs("torch")
    arrays = {"0.weight": numbers(5, 4), "2.weight": numbers(3, 5), "2.bias": numbers(3)}
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(arrays)}
    for shard in set(shards.values()):
        written(tmp_path / shard, **{n: a for n, a in arrays.items() if shards[n] == shard})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    layers = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5, bias=False), torch.nn.Linear(5, 3)
    model = torch.nn.Sequential(*layers).to("cuda" if device == "cuda" else "cpu", torch.bfloat16)
    model[1].weight = model[0].weight
    for targets in (model.state_dict(), dict(model.named_parameters())):
        torch.nn.init.zeros_(model[2].weight)
        ts.load(tmp_path).read_into(targets)
        for name, array in arrays.items():
            assert model.get_parameter(name).tolist() == array.tolist()


@pytest.mark.parametrize(
    ("name", "target", "error", "words"),
    [
        ("absent", np.zeros(3), KeyError, "lacks 'absent'"),
        ("w", np.zeros((4, 3)), ValueError, r"'w': it has the shape \(3, 4\)"),
        ("w", np.zeros((1, 3, 4)), ValueError, "its destination"),
        ("w", (np.s_[:2], np.zeros((3, 4))), ValueError, r"the slice has the shape \(2, 4\)"),
        ("w", (3, np.zeros(4)), IndexError, "'w'"),
        ("w", (np.s_[0, 0, 0], np.zeros(())), IndexError, "'w'"),
        ("w", ([0, 1], np.zeros((2, 4))), (IndexError, TypeError), "'w'"),
        ("w", np.broadcast_to(np.zeros(4), (3, 4)), ValueError, "read-only"),
        ("w", [[0.0] * 4] * 3, (BufferError, TypeError, ValueError), "destination"),
    ],
)
def test_a_wrong_target_is_found_before_anything_is_written(path, name, target, error, words):
    written(path, first=numbers(4) + 1, w=numbers(3, 4))
    first = np.zeros(4, np.float32)
    with pytest.raises(error, match=words):
        ts.load(path).read_into({"first": first, name: target})
    assert not first.any()


def test_a_file_that_was_cut_or_closed_is_refused(path):
    file = ts.load(written(path, w=numbers(300, 400)))
    os.truncate(path, 1000)
    with pytest.raises(ts.FormatError, match="overwritten"):
        file.read("w", np.s_[:, :9])
    file.close()
    with pytest.raises(ValueError, match="was closed"):
        file.read_into({"w": np.zeros((300, 400))})


def test_a_dtype_that_load_would_ignore_is_refused(path, tmp_path):
    written(path, w=numbers(3, dtype=ml_dtypes.bfloat16), ids=numbers(3, dtype=np.int64))
    with pytest.raises(ValueError, match=r"holds bfloat16, not float16.*read\(name, dtype="):
        ts.load(path, dtype=ts.float16)
    assert ts.load(path, dtype=ts.bfloat16)["w"].dtype == ts.bfloat16
    np.savez(tmp_path / "a.npz", untyped=numbers(3, dtype=ml_dtypes.bfloat16), typed=numbers(3))
    assert ts.load(tmp_path / "a.npz", dtype=ts.bfloat16)["untyped"].dtype == ts.bfloat16


@pytest.mark.gpu
def test_it_is_ordered_with_torchs_stream_and_takes_no_gpu_memory(path):
    torch = needs("torch")
    array, side = numbers(4096, 4096), torch.cuda.Stream()
    file = ts.load(written(path, w=array))
    x = torch.zeros(4096, 1024, dtype=torch.float16, device="cuda")
    ts.trim()
    reserved = ts.memory_stats("cuda").reserved
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        needs("tests.support.streams").stall(side)
        x.fill_(-1)
        file.read_into({"w": (np.s_[:, 1024:2048], x)})
        copy = x.clone()
    assert ts.memory_stats("cuda").reserved == reserved
    side.synchronize()
    assert np.array_equal(read(ts.asarray(copy)), array[:, 1024:2048])
