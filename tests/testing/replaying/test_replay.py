"""`replay` on small torch models, against ports that compute with torch's own 16-bit kernels."""

import copy
import json
import random

import numpy as np
import pytest

import tenspan as ts
from tenspan.testing import Trace, replay
from tests.support.common import needs, run_python

torch = needs("torch")
nn = torch.nn
LAYERS, WIDTH, VOCABULARY, TOKENS = 4, 64, 96, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 160), nn.GELU(), nn.Linear(160, WIDTH))

    def forward(self, x):
        normed = self.norm(x)
        heads = (p(normed).unflatten(-1, (4, -1)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, ids, attention_mask=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


MODEL = Decoder().eval()
IDS = torch.randint(VOCABULARY, (1, TOKENS), generator=torch.Generator().manual_seed(1))


def scaled(t):
    return t * 1.05


def garbled(t):
    return t.roll(7, -1)


def traced(faults=(), dtype=torch.bfloat16, model=MODEL, ids=IDS):
    port = copy.deepcopy(model).to(dtype)
    for name, change in dict(faults).items():
        port.get_submodule(name).register_forward_hook(lambda _, __, out, f=change: f(out))
    with torch.no_grad(), Trace().watch(port) as trace:
        port(ids)
    return trace


def dumped(*faults, **options):
    return {name: t.copy().to_torch() for name, t in traced(*faults, **options).items()}


def layers_of(dump, name="l_out-{}"):
    renamed = {name.format(n): dump[f"layers.{n}"][0] for n in range(LAYERS)}
    return renamed | {"result_output": dump["head"][0]}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_correct_port_passes_with_every_tensor_judged(dtype):
    trace = traced(dtype=getattr(torch, dtype))
    found = replay(MODEL, trace)
    assert found.verdict == "pass"
    assert [tensor.name for tensor in found.tensors] == list(trace)
    assert all(tensor.noise_ratio < 3 for tensor in found.tensors)


@pytest.mark.parametrize(
    ("most", "worst", "verdict"),
    [
        (0.005, 0.005, "pass"),
        (0.005, 0.04, "inconclusive"),
        (0, 0.04, "fail"),
        (0.005, 0.2, "fail"),
    ],
)
def test_a_port_that_is_coarser_in_most_rows_may_be_so_in_its_worst(most, worst, verdict):
    sizes = torch.tensor([worst] + [most] * (TOKENS - 1))[:, None]
    signs = torch.randn(TOKENS, VOCABULARY, generator=torch.Generator().manual_seed(0)).sign()
    port = traced({"head": lambda t: t * (1 + sizes * signs)}, torch.float32)
    assert replay(MODEL, port, precision="bf16").tensor("head").verdict == verdict


def test_every_fault_is_named_and_no_other_tensor():
    faults = {"layers.0.k": garbled, "layers.1": scaled, "layers.3.mlp.0": scaled}
    found = replay(MODEL, traced(faults))
    assert (found.verdict, found.first_bad, found.bad) == ("fail", "layers.0.k", list(faults))
    assert found.tensor("layers.1").hint.startswith("scaled by 1.05")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["bad"] == list(faults)


def test_rows_that_are_nearly_constant_may_round_freely():
    model = nn.Sequential(nn.Linear(WIDTH, 2), nn.Sigmoid(), nn.Linear(2, WIDTH))
    model[0].weight.data[1] = model[0].weight.data[0] + 1e-3 * MODEL.head.weight[0]
    model[0].bias.data.zero_()
    x = MODEL.embed.weight.detach().bfloat16()
    assert replay(
        model, {n: t for n, t in traced(model=model, ids=x).items() if n != "0"}, inputs=x
    )


def test_a_pass_says_where_its_limits_are_wide():
    assert replay(MODEL, traced()).notes == ()
    (note,) = replay(MODEL, layers_of(dumped()), inputs=IDS, precision="w4a16").notes
    assert "w4a16 rounds so coarsely in layers.0" in note


def test_a_float32_port_is_held_to_float32():
    faults = {"layers.2.v": lambda t: t.half().float()}
    assert replay(MODEL, traced(faults, torch.float32)).bad == ["layers.2.v"]


def test_only_the_first_nan_is_blamed():
    faults = {"layers.1.o": lambda t: t.index_fill(-1, torch.tensor([3]), torch.nan)}
    assert replay(MODEL, traced(faults)).bad == ["layers.1.o"]


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_saved_trace_remembers_its_inputs(tmp_path, suffix):
    traced({"layers.2": scaled}, torch.float16).save(path := tmp_path / f"port{suffix}")
    assert replay(MODEL, path).bad == ["layers.2"]


@pytest.mark.parametrize("inputs", [IDS, (IDS,), {"ids": IDS}, IDS.numpy(), IDS.tolist()])
def test_inputs_may_be_a_tensor_arguments_or_keywords(inputs):
    assert replay(MODEL, dumped(), inputs=inputs)


def test_bfloat16_values_that_were_saved_as_float32_are_recognised():
    dump = {name: t.float().numpy() for name, t in dumped({"layers.1": scaled}).items()}
    found = replay(MODEL, dump, inputs=IDS)
    assert found.bad == ["layers.1"]
    assert "bfloat16" in found.standard


def test_a_coarser_port_than_its_dump_shows_needs_its_precision():
    with torch.autocast("cpu"):
        dump = layers_of(dumped(dtype=torch.float32))
    del dump["result_output"]
    found = replay(MODEL, dump, inputs=IDS)
    assert found.verdict == "inconclusive"
    assert "--precision bf16" in found.remedy
    assert replay(MODEL, dump, inputs=IDS, precision=torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_is_left_as_it_was(dtype):
    class Counting(Decoder):
        def forward(self, ids):
            self.calls += 1
            self.last = ids
            return super().forward(ids) * self.calls

    model = Counting()
    model.register_buffer("calls", torch.zeros(()))
    model.dropout = nn.Dropout()
    trace, model = traced(model=model), model.to(dtype)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert replay(model, trace)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not hasattr(model, "last")
    assert torch.get_rng_state().equal(generator)
    assert not any(part._forward_hooks or "forward" in vars(part) for part in model.modules())


@pytest.mark.parametrize("change", [scaled, garbled])
@pytest.mark.parametrize("layer", range(1, LAYERS))
def test_other_names_are_matched_by_value_and_a_faulty_one_by_its_pattern(layer, change):
    found = replay(MODEL, layers_of(dumped({f"layers.{layer}": change})), inputs=IDS)
    assert found.bad == [f"layers.{layer}"]
    pairs = {tensor.actual_name: tensor.name for tensor in found.tensors}
    assert pairs == {f"l_out-{n}": f"layers.{n}" for n in range(LAYERS)} | {"result_output": "head"}


def test_a_gross_fault_in_the_first_layer_is_placed_by_trial():
    dump = dumped({"layers.0": garbled})
    found = replay(MODEL, {"inp_embd": dump["embed"]} | layers_of(dump), inputs=IDS)
    assert found.bad == ["layers.0"]


@pytest.mark.parametrize("change", [scaled, garbled])
@pytest.mark.parametrize("faulty", ["layers.1", "layers.2.o", "layers.0.mlp.0", "head"])
def test_names_without_any_pattern_are_placed_by_their_neighbours(faulty, change):
    dump, rng = dumped({faulty: change}), random.Random(0)
    names = {name: "".join(rng.choices("abcdefgh", k=9)) for name in dump}
    found = replay(MODEL, {names[name]: t for name, t in dump.items()}, inputs=IDS)
    assert found.bad == [faulty]
    assert found.tensor(faulty).actual_name == names[faulty]


def test_logits_that_resemble_nothing_still_fail():
    assert replay(MODEL, layers_of(dumped({"head": garbled})), inputs=IDS).verdict == "fail"


def test_tensors_that_no_module_returns_stay_unmatched():
    dump, port = dumped(), {}
    for n in range(LAYERS):
        before = dump[f"layers.{n - 1}" if n else "embed"]
        port[f"plain-{n}"] = nn.functional.layer_norm(before, (WIDTH,))
        port[f"rotated-{n}"] = garbled(dump[f"layers.{n}.q"])
        port[f"ffn_inp-{n}"] = before + dump[f"layers.{n}.o"]
        port[f"l_out-{n}"] = dump[f"layers.{n}"]
    found = replay(MODEL, port, inputs=IDS)
    assert found.ok
    assert set(found.unmatched) == {name for name in port if not name.startswith("l_out")}
    assert "Unmatched: plain-0 (and 3 alike)" in str(found)


def test_a_map_overrules_the_values():
    found = replay(MODEL, layers_of(dumped()), inputs=IDS, map={"l_out-1": "layers.1.mlp"})
    assert found.first_bad == "layers.1.mlp"


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t[0].unflatten(-1, (4, -1)),
        lambda t: t.unflatten(-1, (4, -1)).transpose(1, 2),
        lambda t: t.flatten(),
        lambda t: nn.functional.pad(t[0], (0, 0, 0, 8), value=torch.nan),
        lambda t: nn.functional.pad(t, (0, 0, 5, 0), value=9),
    ],
)
@pytest.mark.parametrize("prefix", ["", "x."])
def test_other_layouts(layout, prefix):
    dump = dumped({"layers.2": scaled})
    port = {f"{prefix}layers.{n}": layout(dump[f"layers.{n}"]) for n in range(LAYERS)}
    assert replay(MODEL, port, inputs=IDS).bad == ["layers.2"]


def test_the_logits_of_the_last_token_alone_are_judged():
    for faults, bad in [({}, []), ({"head": scaled}, ["head"])]:
        port = layers_of(dumped(faults))
        found = replay(MODEL, port | {"result_output": port["result_output"][-1]}, inputs=IDS)
        assert (found.bad, found.unmatched) == (bad, ())


@pytest.mark.parametrize("is_packed", [False, True])
def test_padding_is_not_judged(is_packed):
    ids, mask = IDS.view(2, -1), torch.arange(TOKENS // 2) < torch.tensor([[TOKENS], [7]])
    for faults in [{}, {"layers.1.o": scaled}]:
        port = {
            name: t[mask] if is_packed else t.masked_fill(~mask[..., None], torch.nan)
            for name, t in dumped(faults, ids=ids).items()
        }
        found = replay(MODEL, port, inputs={"ids": ids, "attention_mask": mask.long()})
        assert (found.ok, found.bad) == (not faults, list(faults))


@pytest.mark.parametrize("names", [("layers.{}", "layers.{}:1"), ("hidden-{}", "residual-{}")])
def test_a_residual_apart_from_its_update(names):
    for faults, bad in [({}, []), ({"layers.2.o": lambda t: 1.5 * t}, ["layers.2"])]:
        dump, port = dumped(faults), {}
        for n in range(LAYERS):
            port[names[0].format(n)] = dump[f"layers.{n}.mlp"]
            before = dump[f"layers.{n - 1}" if n else "embed"]
            port[names[1].format(n)] = before + dump[f"layers.{n}.o"]
        found = replay(MODEL, port, inputs=IDS)
        assert (found.ok, found.bad, found.unmatched) == (not bad, bad, ())


@pytest.mark.parametrize("change", [scaled, garbled])
def test_fused_qkv(change):
    dump, port = dumped({"layers.2.k": change}), {}
    for n in range(LAYERS):
        port[f"layers.{n}.qkv"] = torch.cat([dump[f"layers.{n}.{part}"] for part in "qkv"], -1)
        port[f"layers.{n}"] = dump[f"layers.{n}"]
    found = replay(MODEL, port, inputs=IDS)
    assert found.bad == ["layers.2.k"]
    assert found.tensor("layers.2.k").actual_name == "layers.2.qkv[64:128]"


def test_another_shape_fails_by_name():
    dump = dumped()
    found = replay(MODEL, dump | {"layers.1.q": dump["layers.1.q"].mT}, inputs=IDS)
    assert (found.bad, found.tensor("layers.1.q").hint) == (["layers.1.q"], "transposed")


def test_a_dump_that_ends_early_cannot_pass():
    found = replay(MODEL, traced(), only="layers.[01]*")
    assert (found.verdict, found.first_bad) == ("inconclusive", None)
    assert "near the model's output" in found.doubt
    assert replay(MODEL, traced({"layers.1": scaled}), only="layers.[01]*").bad == ["layers.1"]


def test_an_excluded_tensor_is_not_substituted():
    found = replay(MODEL, traced({"layers.1.mlp.0": garbled}), exclude="layers.1.mlp.*")
    assert found.bad == ["layers.1.mlp"]


@pytest.mark.parametrize("select", [dict, layers_of])
@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({"ids": IDS.roll(1)}, "another input"),
        ({"ids": IDS[:, :-3]}, "another input"),
        ({"model": Decoder(seed=1)}, "another model"),
    ],
)
def test_a_dump_of_another_run_is_said_to_be_one(select, run, words):
    found = replay(MODEL, select(dumped(**run)), inputs=IDS)
    assert (found.verdict, found.first_bad) == ("inconclusive", None)
    assert words in found.doubt


def test_a_wrong_embedding_is_a_fault_if_the_trace_knows_its_input():
    assert replay(MODEL, traced({"embed": garbled})).bad == ["embed"]


def test_progress_is_reported_once_for_each_tensor():
    calls, trace = [], traced()
    replay(MODEL, trace, progress=lambda *call: calls.append(call))
    assert calls == [(done, len(trace), name) for done, name in enumerate(trace)]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"inputs": None}, ValueError, "--prompt or --tokens"),
        ({"inputs": "text"}, TypeError, "a tensor, a tuple"),
        ({"inputs": IDS + VOCABULARY}, ValueError, "cannot run on these inputs"),
        ({"precision": "int3"}, ValueError, "w4a16"),
        ({"only": "layer.*"}, ValueError, "matches no tensor"),
        ({"model": {"a": np.ones(2)}}, TypeError, "use diff"),
        ({"actual": {}}, ValueError, "holds no tensors"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        replay(**{"model": MODEL, "actual": dumped(), "inputs": IDS} | options)


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_dump(tmp_path):
    x = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    ts.save(tmp_path / "dump.safetensors", {str(n): abs(x) for n in range(128)})  # 512 MiB
    grown = run_python(f"""
        import resource, torch, tenspan as ts
        from tenspan.testing import replay
        path = {str(tmp_path / "dump.safetensors")!r}
        x = ts.load(path)["0"].to_torch()
        assert replay(torch.nn.Sequential(torch.nn.ReLU()), {{"0": x}}, inputs=x)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert replay(torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(128))), path, inputs=x)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(grown) < 100 << 10


@pytest.mark.gpu
def test_a_model_on_the_gpu():
    model, ids = copy.deepcopy(MODEL).cuda(), IDS.cuda()
    assert replay(model, traced(model=model, ids=ids))
    port = layers_of(dumped({"layers.2": scaled}, model=model, ids=ids))
    assert replay(model, port, inputs=IDS).bad == ["layers.2"]


def test_torchs_own_encoder_is_replayed_on_a_padded_batch():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, TOKENS, WIDTH)
    is_pad = torch.arange(TOKENS) >= torch.tensor([[TOKENS], [9]])
    port = copy.deepcopy(model)
    with torch.no_grad(), Trace().watch(port) as trace:
        port(x, src_key_padding_mask=is_pad)
    assert replay(model, trace)
