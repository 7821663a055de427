import copy
import dataclasses
import inspect
import threading
import time
import types

import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tenspan.testing import Trace, diff, replay
from tests.support.common import needs


def test_add_copies_at_once_from_any_device_and_strides(device):
    source = ts.asarray(np.arange(6.0).reshape(2, 3), device=device)
    trace = Trace()
    trace.add("x", source.permute(1, 0))
    source.fill(-1)
    assert trace["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert trace["x"].device.kind == "cpu"


def test_what_was_recorded_cannot_be_changed_through_the_mapping():
    trace = Trace()
    trace.add("x", [1.0])
    with pytest.raises(ValueError, match="read-only"):
        trace["x"].fill(0)
    trace["x"].release()
    assert trace["x"].tolist() == [1.0]


def test_repeated_names_are_numbered_and_never_overwrite():
    trace = Trace()
    given = [trace.add(name, n) for n, name in enumerate(["x", "x#3", "x", "x", "x#2"])]
    assert given == list(trace) == ["x", "x#3", "x#2", "x#4", "x#2#2"]
    assert [t.item() for t in trace.values()] == [0, 1, 2, 3, 4]


def test_threads_lose_no_tensor():
    trace = Trace()
    threads = [
        threading.Thread(target=lambda: [trace.add("x", 1) for _ in range(200)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(trace) == 800


def test_a_failed_add_uses_up_no_name():
    trace = Trace()
    with pytest.raises(TypeError):
        trace.add("x", object())
    with pytest.raises(TypeError, match="must be a string"):
        trace.add(3, [1])
    with pytest.raises(ValueError, match="add each of its parts"):
        trace.add("x", (np.ones(2), np.ones(3)))
    assert trace.add("x", 1) == "x"


@pytest.mark.parametrize(
    ("suffix", "read"), [(".safetensors", safetensors.numpy.load_file), (".npz", np.load)]
)
def test_save_keeps_the_order_and_the_values(tmp_path, suffix, read):
    arrays = {"z": np.int8([1]), "h.10": np.float64([2]), "h.2": np.float32([3])}
    trace = Trace()
    for name, array in arrays.items():
        trace.add(name, array)
    trace.save(path := tmp_path / f"trace{suffix}")
    assert [tensor.name for tensor in diff(path, trace).tensors] == list(arrays)
    np.testing.assert_equal(dict(read(path)), arrays)


@pytest.fixture
def torch():
    return needs("torch")


def test_watch_records_each_call_in_execution_order_before_in_place_changes(torch):
    relu = torch.nn.ReLU(inplace=True)
    inner = torch.nn.Sequential(torch.nn.Linear(2, 4), relu)
    model = torch.nn.Sequential(inner, relu)
    inner[0].bias.data.fill_(-5)
    x = torch.ones(3, 2)
    trace = Trace()
    with trace.watch(model):
        model(x)
    assert list(trace) == ["0.0", "0.1", "0", "0.1#2", "<output>"]
    assert trace["0.0"].tolist() == inner[0](x).tolist()
    assert trace["0"].tolist() == [[0] * 4] * 3
    assert len(trace) == 5  # the call above came after the block


def test_watch_names_the_parts_of_structured_outputs(torch):
    @dataclasses.dataclass
    class Extras:
        state: object

    class Several(torch.nn.Module):
        def forward(self, x):
            return None, x, {"weights": x + 1, "label": "text"}, Extras(x + 2)

    with Trace().watch(model := Several()) as trace:
        model(torch.zeros(1))
    found = {name: t.item() for name, t in trace.items()}
    assert found == {"Several": 0, "Several:2:weights": 1, "Several:3:state": 2}


def test_watch_removes_its_hooks_after_an_error(torch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError), Trace().watch(model):
        model(torch.ones(3))
    assert not model[0]._forward_hooks
    assert not model[0]._forward_pre_hooks
    assert "forward" not in vars(model[0])


def test_watch_takes_globs_and_refuses_to_record_nothing(torch):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Tanh())
    with Trace().watch(model, only="1") as trace:
        model(torch.ones(1))
    assert list(trace) == ["1"]
    with pytest.raises(ValueError, match="matches no submodule"), Trace().watch(model, only="h.*"):
        pass
    with pytest.raises(TypeError, match="torch module"), Trace().watch(len):
        pass


@pytest.fixture
def capped(torch):
    class Capped(torch.nn.Module):
        """It calls one submodule through `forward`, and then works on the result itself."""

        def __init__(self):
            super().__init__()
            self.norm, self.head, self.cap = torch.nn.LayerNorm(4), torch.nn.Linear(4, 8), 0.5

        def forward(self, x):
            return self.cap * (self.head(self.norm.forward(x).sin()) / self.cap).tanh()

    torch.manual_seed(0)
    return Capped(), torch.randn(3, 4)


def traced(model, call, x):
    with Trace().watch(model) as trace:
        call(x)
    return trace


def test_watch_sees_a_fault_after_the_last_submodule(capped):
    model, x = capped
    expected = traced(model, model, x)
    assert expected["<output>"].tolist() == model(x).tolist()
    model.cap = 1e9
    assert diff(expected, traced(model, model, x)).suspect == "<output>"


RESULTS = {
    "an array": lambda t: t.numpy(),
    "lists": lambda t: t.tolist(),
    "lists of several lengths": lambda t: [row[: n + 2] for n, row in enumerate(t.tolist())],
    "a number": lambda t: t.max().item(),
    "an object": lambda t: types.SimpleNamespace(seconds=time.monotonic(), values=t),
    "an array beside a tensor": lambda t: (t.new_ones(1), t.numpy()),
    "lists beside a tensor": lambda t: {"first": t.new_ones(1), "values": t.tolist()},
}


@pytest.mark.parametrize("wrap", RESULTS.values(), ids=RESULTS)
def test_watch_sees_a_fault_in_a_result_that_is_no_tensor(capped, wrap, torch):
    model, x = capped
    model.register_forward_hook(lambda _, __, out: wrap(out.detach()))
    expected = traced(model, model, x)
    assert diff(expected, traced(model, model, x))
    assert replay(model, expected, precision="fp32")
    model.cap = 1e9
    assert not diff(expected, traced(model, model, x))
    assert not replay(model, expected, precision="fp32")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda ids, scores: (ids, scores),
        lambda ids, scores: list(zip(ids, scores, strict=True)),
        lambda ids, scores: [{"id": n, "p": p} for n, p in zip(ids, scores, strict=True)],
        lambda ids, scores: {"choices": [types.SimpleNamespace(ids=ids, scores=scores)]},
    ],
)
def test_ids_are_recorded_apart_from_their_scores(capped, wrap):
    model, x = capped
    model.register_forward_hook(lambda *_: wrap([45001, 18002, 7], [0.5, 0.25, 0.125]))
    results = [t for name, t in traced(model, model, x).items() if name.startswith("<output>")]
    assert [(t.dtype.name, t.tolist()) for t in results] == [
        ("int64", [45001, 18002, 7]),
        ("float32", [0.5, 0.25, 0.125]),
    ]


def test_a_diff_says_that_no_result_was_recorded(capped, tmp_path):
    model, x = capped
    trace = traced(model, model.norm, x)
    trace.save(path := tmp_path / "parts.safetensors")
    for expected in (trace, path):
        assert "did not record <output>," in str(diff(expected, dict(trace)))
    assert not diff(dict(trace), dict(trace)).notes


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda t: {"logits": t, "seconds": time.monotonic()}, "<output>:seconds"),
        (lambda t: (t, types.SimpleNamespace(state=t)), "<output>:1:state"),
    ],
)
def test_a_diff_names_the_results_that_were_left_out(capped, tmp_path, wrap, name):
    model, x = capped
    model.register_forward_hook(lambda _, __, out: wrap(out))
    traced(model, model, x).save(path := tmp_path / "expected.safetensors")
    found = diff(path, dict(traced(model, model, x)))
    assert found
    assert f"did not record {name}," in str(found)


def test_watch_records_each_call_of_forward_once(capped):
    model, x = capped
    for call in (model, lambda x: model.forward(x)):
        trace = traced(model, call, x)
        assert list(trace) == ["norm", "head", "<output>"]
        assert trace["norm"].tolist() == model.norm(x).tolist()


def test_watch_sees_what_earlier_hooks_return(capped):
    model, x = capped
    model.head.register_forward_hook(lambda _, __, output: 0 * output)
    assert traced(model, model, x)["head"].tolist() == [[0] * 8] * 3


def test_watch_leaves_a_replaced_forward_its_signature_and_copies_intact(capped):
    model, x = capped
    model.norm.forward = replaced = lambda hidden: hidden + 1
    with Trace().watch(model) as outer, Trace().watch(model) as inner:
        assert list(inspect.signature(model.forward).parameters) == ["x"]
        twin = copy.deepcopy(model)
        model(x)
    assert list(outer) == list(inner) == ["norm", "head", "<output>"]
    assert model.norm.forward is replaced
    twin.cap = 1e-3
    assert twin(x).abs().max() <= 1e-3


@pytest.mark.parametrize("how", ["wrapper", "in place", "submodule", "function"])
def test_watch_records_code_that_is_already_compiled(torch, capped, how):
    model, x = capped
    expected, runs = traced(model, model, x), []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    call = watched = model
    if how == "wrapper":
        call = watched = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    elif how == "submodule":
        model.head = torch.compile(model.head, backend=backend)
    else:
        call = torch.compile(lambda x: model(x), backend=backend)
    try:
        call(x)
        runs.clear()
        actual = traced(watched, call, x)
    finally:
        torch.compiler.reset()
    assert list(actual) == list(expected)
    assert diff(expected, actual)
    assert runs or how == "submodule"  # torch compiles none of its own layers alone.


@pytest.mark.parametrize("only", [None, "layers.0"])
def test_watch_records_torchs_own_encoder_on_a_padded_batch(torch, only):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    is_pad = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model.layers[0](x, src_key_padding_mask=is_pad).detach()
    with torch.no_grad(), Trace().watch(model, only=only) as trace:
        model(x, src_key_padding_mask=is_pad)
    np.testing.assert_allclose(trace["layers.0"].to_numpy(), expected.numpy(), atol=1e-5)
    assert model.use_nested_tensor


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_watch_dequantises_an_output_and_names_one_that_it_cannot_record(torch):
    model = torch.nn.Sequential(torch.nn.Identity())
    with Trace().watch(model) as trace:
        model(torch.quantize_per_tensor(torch.tensor([1.5, -2.0]), 0.5, 0, torch.qint8))
        with pytest.raises(BufferError, match=r"cannot record '0'.*only="):
            model(torch.eye(2).to_sparse())
    assert trace["0"].to_numpy().tolist() == [1.5, -2.0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_watch_refuses_torchscript_by_name(torch):
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="TorchScript runs no hooks"), Trace().watch(model):
        pass
