"""Each probe against a small engine that has the fault which it is for."""

import copy
import dataclasses
import datetime
import json
import math

import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tests.support import stand_ins
from tests.support.browser import open_page
from tests.support.common import needs
from tests.support.engine import in_dtype
from tests.support.stand_ins import Raw, serving

pytestmark = pytest.mark.heavy


def audit(engine, model, **options):
    usual = {"precision": "bf16", "tokenizer": model.tokenizer, "quick": True, "max_context": 100}
    return tt.audit(engine, model.reference, **usual | options)


def changed(engine, edit):
    """`edit(request, reply)` changes each reply in place."""

    def generate(requests):
        replies = engine(requests)
        for pair in zip(requests, replies, strict=True):
            edit(*pair)
        return replies

    return generate


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_a_correct_engine_passes_every_probe(tiny, family):
    model, stages = tiny(family), []
    report = audit(model.engine(), model, max_context=300, progress=lambda *s: stages.append(s))
    report.check()
    assert (report.skipped, report.behaves_like) == ({}, "bf16")
    assert 0.7 < report.noise_ratio < 1.3
    assert [done for done, _, _ in stages] == sorted(done for done, _, _ in stages)


@pytest.mark.parametrize(
    ("name", "probe", "words"),
    [
        ("LostCacheScales", "length", "what decoding does to the KV cache"),
        ("LostChunkState", "length", "from position 128 on if the prompt has over 128 tokens"),
        ("WrongMerge", "cache", "only when a prefix comes from the cache"),
        ("OverreadPage", "prose", "block boundaries, every 16 tokens"),
        ("DroppedPaddingMask", "batch", "padding"),
        ("DoubledStartToken", "template", "'<s>' (1) is doubled"),
        ("RemovedStartToken", "template", "'<s>' (1) is missing"),
        ("BiasedNoise", "sampling", "a lower temperature"),
        ("IgnoredTopP", "sampling", "top-p 0.6"),
        ("SharedSeed", "sampling", "share a random seed"),
        ("IgnoredEnd", "stop", "after the end token '<end_of_turn>'"),
    ],
)
def test_a_fault_is_found_by_its_probe(tiny, faults, name, probe, words):
    model = tiny("llama")
    engine = model.engine(getattr(faults, name))
    (finding,) = audit(engine, model, probes=[probe], max_context=300).findings
    assert finding.probe == probe
    assert words in finding.cause


@pytest.mark.parametrize("window", [50, 70, 300])
def test_a_fault_of_the_length_is_narrowed_down_and_blamed_on_no_other_probe(
    tiny, faults, window, monkeypatch
):
    monkeypatch.setattr(faults, "WINDOW", window)
    model, probes = tiny("llama"), ["length", "cache", "batch"]
    engine = model.engine(faults.MisplacedWindow)
    (finding,) = audit(engine, model, probes=probes, max_context=512).findings
    assert finding.probe == "length"
    assert window <= finding.position <= 1.02 * window + 1
    assert f"wrong from position {finding.position} on:" in finding.cause


@pytest.mark.parametrize("window", [32, 48])
def test_a_window_that_most_short_prompts_reach_is_still_a_fault_of_the_length(
    tiny, faults, window, monkeypatch
):
    monkeypatch.setattr(faults, "WINDOW", window)
    model = tiny("llama")
    (finding,) = audit(model.engine(faults.MisplacedWindow), model, probes=["length"]).findings
    assert finding.probe == "length"
    assert window <= finding.position <= window + 3


@pytest.mark.parametrize(("error", "verdict"), [(0.04, "inconclusive"), (0.3, "fail")])
def test_errors_that_a_long_float16_sum_explains_are_inconclusive(tiny, faults, error, verdict):
    torch, model = needs("torch"), tiny("llama")
    random = torch.Generator().manual_seed(0)

    class Drifting(faults.Engine):
        def feed(self, tokens, positions):
            rows = super().feed(tokens, positions).float()
            size = error * (positions[-1] // 400) / 3
            return rows + size * torch.randn(rows.shape, generator=random)

    engine = Drifting(in_dtype(model.reference, "float16"), model.tokenizer)
    report = audit(engine, model, precision="fp16", probes=["length"], max_context=1500)
    assert report.verdict == verdict
    assert ("sums in float16" in str(report)) == (verdict == "inconclusive")


def test_a_missing_soft_cap_is_named(tiny, faults):
    model = tiny("gemma2")
    (finding,) = audit(model.engine(faults.MissingSoftCap), model, probes=[]).findings
    assert "soft cap" in finding.cause


def test_a_start_token_that_is_doubled_in_secret_is_named(tiny):
    model = tiny("llama")
    engine = model.engine()

    def doubling(requests):
        return engine([type(r)(**vars(r) | {"prompt": [1, *r.prompt]}) for r in requests])

    report = audit(doubling, model, probes=["length"])
    assert report.findings[0].cause.endswith("the start token '<s>' (1) were doubled")
    assert "--precision" not in str(report)


def test_an_engine_that_stops_where_the_model_goes_on_fails(tiny):
    def cut(request, reply):
        if not request.ignore_end and not request.logit_bias:
            del reply["tokens"][15:], reply["top_log_probs"][15:]

    def uncounted(path, body, reply):
        reply.pop("usage", None)

    model = tiny("llama")
    engine = changed(model.engine(), cut)
    with serving(stand_ins.VLLM(engine, model.tokenizer, tamper=uncounted)) as url:
        for each in (url, engine):
            (finding,) = audit(each, model, probes=["stop"]).findings
            assert "where the model would go on" in finding.cause


def test_empty_replies_to_long_prompts_do_not_pass(tiny):
    def emptied(request, reply):
        if len(request.prompt) > 80:
            reply.update(tokens=[], top_log_probs=[])

    model = tiny("llama")
    with serving(stand_ins.VLLM(changed(model.engine(), emptied), model.tokenizer)) as url:
        report = audit(url, model, probes=["length"])
    assert not report.ok
    assert "a prompt of 92 tokens" in str(report)


def test_a_prompt_that_is_cut_within_the_stated_context_fails(tiny):
    class Cutting(stand_ins.VLLM):
        def ids(self, prompt):
            return super().ids(prompt)[-88:]

    model = tiny("llama")
    with serving(Cutting(model.engine(), model.tokenizer)) as url:
        (finding,) = audit(url, model, probes=["length"]).findings
    assert (finding.probe, finding.position) == ("length", 88)


def test_a_refusal_in_unknown_words_bounds_the_probes(tiny):
    def refusing(path, body, reply):
        return Raw(400, b"no") if body and len(body["prompt"]) > 80 else None

    model = tiny("llama")
    with serving(stand_ins.VLLM(model.engine(), model.tokenizer, tamper=refusing)) as url:
        report = audit(url, model, probes=["length"])
    assert report.to_dict()["probes"]["length"]["noise_ratio"] < 1.5
    assert "nothing beyond 75 tokens" in report.skipped["length"]


def test_the_step_at_which_decoding_goes_wrong_is_named(tiny, faults):
    class Gross(faults.LostCacheScales):
        scale = 32  # One value among a hundred must outweigh rounding at its very first step.

    model = tiny("llama")
    (finding,) = audit(model.engine(Gross), model, probes=["length"], max_context=300).findings
    assert "after 50 new tokens" in finding.cause


@pytest.mark.parametrize(("days", "is_right"), [(-1, True), (1, True), (40, False)])
def test_a_template_may_hold_the_date_of_another_time_zone(tiny, days, is_right):
    model = tiny("llama")
    model = dataclasses.replace(model, tokenizer=copy.deepcopy(model.tokenizer))
    # The tiny tokenizer knows letters and no digits.
    engine, date = model.engine(), datetime.datetime.now() + datetime.timedelta(days)
    theirs = model.tokenizer.chat_template + date.strftime("%A %B").lower()
    model.tokenizer.chat_template += "{{ strftime_now('%A %B') | lower }}"
    engine.chat_prompt = lambda messages: model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, chat_template=theirs
    )
    assert audit(engine, model, probes=["template"], max_context=40).ok == is_right


def test_special_ids_outside_the_vocabulary_are_left_out(tiny):
    model = tiny("llama")
    odd = dataclasses.replace(model, reference=copy.deepcopy(model.reference))
    odd.reference.generation_config.eos_token_id = [2, 50_256]
    odd.reference.generation_config.pad_token_id = -1
    audit(model.engine(), odd, probes=["stop"], max_context=40).check()


@pytest.mark.parametrize(
    ("edit", "words"), [(lambda v: v + 12, "not normalised"), (lambda v: math.nan, "NaN")]
)
def test_values_that_are_no_log_probs_fail(tiny, edit, words):
    def spoil(request, reply):
        reply["top_log_probs"] = [
            {t: edit(v) for t, v in o.items()} for o in reply["top_log_probs"]
        ]

    model = tiny("llama")
    report = audit(changed(model.engine(), spoil), model, probes=["length"])
    assert words in report.findings[0].cause
    assert "would hide" in report.skipped["length"]
    json.dumps(report.to_dict(), allow_nan=False)


def test_the_figures_of_quality_are_those_of_a_known_temperature(tiny):
    torch, model, rows = needs("torch"), tiny("llama"), []

    def warm(requests):
        (request,) = requests
        seen, tops = list(request.prompt), []
        for _ in range(request.max_tokens):
            with torch.no_grad():
                logits = model.reference(torch.tensor([seen])).logits[0, -1].double()
            true, given = logits.log_softmax(-1), (logits / 1.2).log_softmax(-1)
            values, tokens = given.topk(64)
            tops.append(dict(zip(tokens.tolist(), values.tolist(), strict=True)))
            seen.append(int(tokens[0]))
            if not request.ignore_end:
                rows.append([true.exp() @ (true - given), true.max() - given.max()])
        return [{"tokens": seen[len(request.prompt) :], "top_log_probs": tops}]

    report = audit(warm, model, probes=[], max_context=40)
    kl, loss = torch.tensor(rows).mean(0).tolist()
    assert report.kl.value == pytest.approx(kl, rel=0.1)
    assert report.perplexity_ratio.value == pytest.approx(math.exp(loss), rel=1e-3)
    assert report.top1_agreement == (1, 0)
    assert 0 < report.kl.error < report.kl.value / 3


@pytest.mark.parametrize(
    ("stand_in", "kind", "skipped"),
    [
        (stand_ins.VLLM, "vLLM", set()),
        (stand_ins.BareVLLM, "vLLM", {"template", "stop"}),
        (stand_ins.SGLang, "SGLang", set()),
        (stand_ins.TrtllmServe, "trtllm-serve", set()),
        (stand_ins.OpenAI, "OpenAI completions", {"sampling"}),
        (stand_ins.ChatOnly, "OpenAI chat", {"sampling"}),
    ],
)
def test_each_kind_of_server_is_recognised_and_judged(tiny, faults, stand_in, kind, skipped):
    model = tiny("llama")
    with serving(stand_in(model.engine(faults.WrongMerge), model.tokenizer)) as url:
        report = audit(url, model, max_context=96)
    assert report.to_dict()["server"]["kind"] == kind
    assert [finding.probe for finding in report.findings] == ["cache"], report
    assert set(report.skipped) == skipped, report


def test_text_alone_is_judged_by_margins_and_said_to_be_blind(tiny):
    model = tiny("llama")
    for engine, is_right in ((model.engine(), True), (tiny("mistral").engine(), False)):
        with serving(stand_ins.TextOnly(engine, model.tokenizer)) as url:
            report = audit(url, model, probes=[], max_context=40)
        assert (report.verdict != "fail", report.noise_ratio) == (is_right, None), report
    assert "gives no log-probs" in str(report)


@pytest.mark.parametrize("states_context", [True, False])
def test_a_short_context_bounds_the_probes(tiny, states_context):
    model = tiny("llama")
    with serving(stand_ins.VLLM(model.engine(), model.tokenizer, 70, states_context)) as url:
        report = audit(url, model, probes=["length", "batch"], max_context=None)
    report.check()
    assert ("nothing beyond" in report.skipped.get("length", "")) != states_context


def test_another_model_fails_and_another_vocabulary_is_refused(tiny):
    model = tiny("llama")
    assert audit(tiny("mixtral").engine(), model, probes=[]).verdict == "fail"
    foreign = changed(model.engine(), lambda _, reply: reply["tokens"].__setitem__(0, 50_000))
    with pytest.raises(ValueError, match="another model or vocabulary"):
        audit(foreign, model)


def test_saved_replies_are_judged_elsewhere_by_the_command(tiny, faults, tmp_path):
    model, run = tiny("llama"), CliRunner().invoke
    folder, saved, page = (str(tmp_path / name) for name in ("model", "saved", "page.html"))
    model.reference.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    with serving(stand_ins.VLLM(model.engine(faults.LostChunkState), model.tokenizer)) as url:
        options = ["--quick", "--max-context", "200", "--probe", "length,template"]
        assert run(app, ["audit", url, *options, "--save", saved]).exit_code == 3
    options = ["--model", folder, "--precision", "bf16", "--device", "auto"]
    done = run(app, ["audit", saved, *options, "--json", "--html", page])
    report = json.loads(done.stdout)
    assert (done.exit_code, report["probes"]["template"]["status"]) == (1, "pass")
    (finding,) = report["findings"]
    assert "wrong from some position between" in finding["cause"]
    assert finding["curl"].startswith(f"curl -sS {url}/v1/completions")

    shown = open_page(page)
    assert not shown.console
    assert shown.dom.find("h1").text == "FAIL under bf16: length"
    assert finding["cause"] in shown.dom.find("div", "verdict").text
    assert shown.dom.find("pre").text == finding["curl"]
    assert len(shown.dom.find("g", "of-prose").find_all("circle")) > 50


def test_a_reference_with_offloaded_weights_has_the_same_noise(tiny, tmp_path):
    needs("accelerate")
    model = tiny("llama")
    model.reference.save_pretrained(tmp_path / "model")
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu"}
    spread = needs("transformers").AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=places | {"model.rotary_emb": "cpu", "lm_head": "disk"},
        offload_folder=tmp_path / "offload",
    )
    audit(model.engine(), model, probes=[], max_context=40, save=tmp_path / "saved")
    reports = [
        tt.audit(tmp_path / "saved", reference, precision="bf16", device=device)
        # All run on the host, since a GPU's twins round otherwise and may tip a canary.
        for reference, device in ((model.reference, "cpu"), (spread, "auto"), (spread, "auto"))
    ]
    for report in reports:
        assert report.noise_ratio == pytest.approx(reports[0].noise_ratio, rel=0.05)
        assert report.blind_to == reports[0].blind_to


@pytest.mark.gpu
def test_the_reference_may_be_spread_over_the_gpus(tiny, faults, tmp_path):
    needs("accelerate")
    model = tiny("llama")
    model.reference.save_pretrained(tmp_path)
    options = {"precision": "bf16", "tokenizer": model.tokenizer, "quick": True, "device": "auto"}
    report = tt.audit(model.engine(faults.LostChunkState), tmp_path, **options)
    assert [(each.probe, each.position) for each in report.findings] == [("length", 128)]
    assert 0.7 < report.noise_ratio < 1.3
