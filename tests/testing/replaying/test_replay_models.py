"""`replay` and its command on tiny transformers models."""

import copy
import json

import pytest
from typer.testing import CliRunner

import tenspan as ts
from examples.support.caches import with_cache
from tenspan.cli.app import app
from tenspan.testing import Trace, diff, replay
from tests.support import models
from tests.support.browser import open_page
from tests.support.common import needs

pytestmark = pytest.mark.heavy
torch = needs("torch")
IDS = torch.randint(3, 64, (1, 48), generator=torch.Generator().manual_seed(0))


def in_bfloat16(model, *scaled):
    port = copy.deepcopy(model)
    for weight in port.parameters():
        weight.data = weight.data.bfloat16()
    for name in scaled:
        port.get_submodule(name).register_forward_hook(lambda _, __, out: out * 1.05)
    return port


def traced(port, *arguments, only=None, **keywords):
    with torch.no_grad(), Trace().watch(port, only=only) as trace:
        port(*arguments or (IDS,), **keywords)
    return trace


def test_the_steps_of_decoding_are_replayed_with_their_cache(tmp_path):
    model = models.decoder()
    for faults in [(), ("model.layers.1.mlp.up_proj",)]:
        port = in_bfloat16(model, *faults)
        with Trace().watch(port) as trace:
            port.generate(IDS[:, :9], max_new_tokens=3, do_sample=False)
        trace.save(tmp_path / "steps.safetensors")
        found = replay(model, tmp_path / "steps.safetensors")
        assert len(found.tensors) == len(trace)
        assert found.bad == [name + step for name in faults for step in ("", "#2", "#3")]


def test_one_step_after_a_cache_that_was_filled_earlier():
    model = models.decoder()
    port = in_bfloat16(model)
    cache = needs("transformers").DynamicCache()
    port(IDS[:, :-1], **with_cache(port, cache))
    assert replay(model, traced(port, IDS[:, -1:], **with_cache(port, cache)))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_left_padding(place):
    model = models.decoder().to(place)
    mask = (torch.arange(24) >= torch.tensor([[0], [9]])).long().to(place)
    port = in_bfloat16(model, "model.layers.0.mlp")
    port.set_attn_implementation("eager")
    found = replay(model, traced(port, IDS.view(2, -1).to(place), attention_mask=mask))
    assert found.bad == ["model.layers.0.mlp"]


def test_a_port_with_rounded_rotary_frequencies_passes_with_a_note():
    model = models.decoder(hidden_size=128)
    found = replay(model, traced(copy.deepcopy(model).bfloat16(), IDS.repeat(1, 8)))
    assert found.ok
    assert "rotary frequencies" in found.notes[0]


def test_another_rotary_base_fails():
    model, port = models.decoder(), in_bfloat16(models.decoder(rope_theta=500.0))
    assert replay(model, traced(port)).bad == ["model.rotary_emb", "model.rotary_emb:1"]


def test_a_missing_soft_cap_fails_at_the_output_under_any_name():
    model = models.decoder("Gemma2", final_logit_softcapping=3.0, head_dim=16)
    port = in_bfloat16(model)
    port.config.final_logit_softcapping = None
    port.set_attn_implementation("eager")
    trace = traced(port)
    assert replay(model, trace).bad == ["<output>"]
    dump = {f"l_out-{n}": trace[f"model.layers.{n}"] for n in range(2)}
    assert replay(model, dump | {"logits": trace["<output>"]}, inputs=IDS).bad == ["<output>"]


@pytest.mark.parametrize("only", [None, ["model.layers.?", "lm_head"]])
def test_experts_may_differ_at_a_near_tie_and_nowhere_else(only):
    model = models.decoder("Mixtral", num_local_experts=8, num_hidden_layers=3)
    ids, port = IDS.repeat(1, 6), in_bfloat16(model)
    ours, theirs = (
        traced(each, ids)["model.layers.2.mlp.gate:2"].tolist() for each in (model, port)
    )
    assert any(set(one) != set(other) for one, other in zip(ours, theirs, strict=True))
    assert replay(model, traced(port, ids, only=only))

    router = port.model.layers[1].mlp.gate.weight.data
    router[[0, 1]] = router[[1, 0]]
    found = replay(model, traced(port, ids, only=only))
    assert found.bad
    assert all(name.startswith("model.layers.1") for name in found.bad)


def test_a_fused_projection_of_the_model_against_a_port_with_three():
    model = models.decoder("Phi3", num_hidden_layers=3)
    port = in_bfloat16(model)
    port.model.layers[1].self_attn.qkv_proj.weight.data[64:] *= 1.05
    trace, dump = traced(port), {}
    for n in range(3):
        fused = trace[f"model.layers.{n}.self_attn.qkv_proj"].copy().to_torch()
        dump |= {f"{part}cur-{n}": t for part, t in zip("QKV", fused.chunk(3, -1), strict=True)}
        dump[f"l_out-{n}"] = trace[f"model.layers.{n}"]
    found = replay(model, dump, inputs=IDS)
    assert (found.bad, found.unmatched) == (["model.layers.1.self_attn.qkv_proj"], ())


def test_a_name_that_means_something_else_in_vllm_is_left_out():
    model = models.decoder(num_hidden_layers=3)
    trace, dump = traced(in_bfloat16(model)), {}
    for n in range(3):
        mlp = f"model.layers.{n}.mlp"
        gate, act, up = (
            trace[f"{mlp}.{p}"].copy().to_torch() for p in ("gate_proj", "act_fn", "up_proj")
        )
        dump |= {f"{mlp}.gate_up_proj": torch.cat([gate, up], -1), f"{mlp}.act_fn": act * up}
        dump |= {name: trace[name] for name in (f"{mlp}.down_proj", f"model.layers.{n}")}
    found = replay(model, dump, inputs=IDS)
    assert found.ok
    assert found.unmatched == tuple(f"model.layers.{n}.mlp.act_fn" for n in range(3))


@pytest.mark.parametrize("precision", ["w8a16", "w4a16"])
def test_a_quantised_port_passes_at_its_own_precision_only(precision):
    model, steps = models.decoder(hidden_size=64), {"w8a16": 31, "w4a16": 7}[precision]
    port = in_bfloat16(model)
    for weight in port.model.layers.parameters():
        if weight.ndim == 2:
            groups = weight.data.view(-1, 16 if precision == "w4a16" else 8)
            scales = groups.abs().amax(1, keepdim=True).float() / steps
            groups.copy_((groups / scales).round() * scales)
    assert replay(model, traced(port), precision=precision)
    assert not replay(model, traced(port))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model, tokenizer = (
        tmp_path_factory.mktemp("model"),
        models.decoder(),
        models.tokenizer(),
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ids = tokenizer("the river café the river", return_tensors="pt").input_ids
    trace = traced(in_bfloat16(model, "model.layers.1.mlp"), ids)
    trace.save(remembering := folder.parent / "trace.safetensors")
    ts.save(plain := folder.parent / "plain.safetensors", dict(trace))
    return folder, remembering, plain, ",".join(map(str, ids[0].tolist()))


def run(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)


def test_the_command_takes_its_input_from_the_trace_a_prompt_or_tokens(saved):
    folder, remembering, plain, tokens = saved
    for given in (
        [remembering],
        [plain, "--prompt", "the river café the river"],
        [plain, "--tokens", tokens],
    ):
        done = run(folder, *given, "--json")
        assert (done.exit_code, json.loads(done.stdout)["bad"]) == (1, ["model.layers.1.mlp"])


def test_the_exit_codes_of_the_command(saved):
    folder, remembering, plain, _ = saved
    assert run(folder, remembering, "--slack", "9").exit_code == 0
    assert run(folder, plain, "--prompt", "river the the café user").exit_code == 3
    for options, words in [
        ([], "--prompt or --tokens"),
        (["--tokens", "1,x"], "as 1,2,3"),
        (["--tokens", "1,999"], "cannot run on these inputs"),
        (["--tokens", "1", "--prompt", "the"], "pass one"),
    ]:
        done = run(folder, plain, *options)
        assert done.exit_code == 2
        assert words in " ".join(done.stderr.split())


def test_a_trace_of_the_model_without_its_head_keeps_its_names(saved):
    port = in_bfloat16(models.decoder(), "model.layers.0.mlp")
    assert replay(saved[0], traced(port.model)).bad == ["layers.0.mlp"]


def test_the_page_opens_at_the_fault(saved, tmp_path):
    run(*saved[:2], "--html", tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.console == []
    assert "model.layers.1.mlp" in page.dom.find("h1").text
    assert "scaled by 1.05" in page.dom.find(id="first-bad").text


@pytest.fixture(scope="module")
def normed():
    model = models.decoder(num_hidden_layers=4)
    model.model.norm.weight.data.uniform_(0.5, 2)
    return model


def under_other_names(model, ids=IDS):
    trace = traced(in_bfloat16(model), ids)
    names = {f"l_out-{n}": f"model.layers.{n}" for n in range(4)} | {"result_norm": "model.norm"}
    return {new: trace[old].copy().to_torch()[0] for new, old in names.items()}


def test_a_wrong_last_tensor_never_passes(normed):
    dump, weight = under_other_names(normed), normed.model.norm.weight.detach()
    last = dump["result_norm"]
    assert replay(normed, dump, inputs=IDS)
    for wrong in (last.roll(3, -1), last * torch.nan):
        assert replay(normed, dump | {"result_norm": wrong}, inputs=IDS).bad == ["model.norm"]
    for change in ({"result_norm": last / weight}, {"result_output": torch.randn(48, 63)}):
        assert not replay(normed, dump | change, inputs=IDS)


def test_hidden_states_end_with_the_final_norm(normed):
    states = normed(IDS, output_hidden_states=True).hidden_states
    found = replay(normed, {f"hidden_states.{n}": t for n, t in enumerate(states)}, inputs=IDS)
    assert found.ok
    assert found.tensor("model.norm").actual_name == "hidden_states.4"


def test_a_start_token_that_only_the_port_had_is_another_input(normed):
    longer = torch.cat([torch.tensor([[1]]), IDS[:, :8]], 1)
    found = replay(normed, under_other_names(normed, longer), inputs=IDS[:, :8])
    assert (found.verdict, "another input" in found.doubt) == ("inconclusive", True)
    found = diff(traced(normed, IDS[:, :8]), traced(normed, longer))
    assert (found.verdict, "another input" in found.doubt) == ("inconclusive", True)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_16_bit_reference_keeps_the_state_that_it_reassigns(is_lost):
    class Delay(torch.nn.Module):
        def forward(self, x):
            earlier, self.state = self.state, x
            return x + earlier

    def built():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), Delay(), torch.nn.Linear(64, 64))
        model[1].register_buffer("state", torch.zeros(4, 64))
        return model.bfloat16()

    with Trace().watch(port := built()) as trace, torch.no_grad():
        for x in torch.randn(3, 4, 64).bfloat16():
            if is_lost:
                port[1].state = torch.zeros_like(x)
            port(x)
    assert replay(built(), trace).verdict == ("fail" if is_lost else "pass")


def test_a_cache_whose_first_layer_is_empty_is_not_taken_for_an_empty_one():
    sizes = {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 32}
    model = models.decoder("RecurrentGemma", **sizes)
    with Trace().watch(model) as trace:
        model.generate(IDS[:, :9], max_new_tokens=3, min_new_tokens=3)
    with pytest.raises(ValueError, match="cannot remember the DynamicCache"):
        replay(model, trace)


def test_a_beam_search_is_refused(normed):
    with Trace().watch(normed) as trace:
        normed.generate(IDS[:, :9], max_new_tokens=4, num_beams=3)
    with pytest.raises(ValueError, match="beam search"):
        replay(normed, trace)


def test_a_convolutional_model_with_batch_norm():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = models.seeded("ResNetModel", needs("transformers").ResNetConfig(**sizes))
    for faults in [(), ("encoder.stages.1",)]:
        port = in_bfloat16(model, *faults).bfloat16()
        found = replay(model, traced(port, torch.randn(1, 3, 64, 64).bfloat16()))
        assert (found.ok, found.bad) == (not faults, list(faults))
