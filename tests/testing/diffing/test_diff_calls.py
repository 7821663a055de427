"""What `diff` takes from the inputs that two traces remember: padding, and other tokens."""

import copy
import types

import pytest

from examples.support.caches import with_cache
from tenspan.testing import Trace, diff, replay
from tests.support import models
from tests.support.common import needs

torch = needs("torch")


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32)

    def forward(self, input_ids, attention_mask=None, logits_to_keep=0):
        return self.mix(self.embed(input_ids)[:, -logits_to_keep:])


def watched(use, change):
    model = Lookup()
    model.mix.register_forward_hook(lambda _, __, out: change(out))
    with torch.no_grad(), Trace().watch(model) as trace:
        use(model)
    return trace


def traced(*calls, change=lambda out: out, **keywords):
    return watched(lambda model: [model(torch.tensor(ids), **keywords) for ids in calls], change)


def with_row(place, value=3.0):
    def change(out):
        out[place] = value
        return out

    return change


PROMPTS = [list(range(8)), list(range(10, 18))]


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (with_row((1, 0)), "inconclusive"),
        (with_row((1, 1)), "fail"),
        (with_row((0, 0)), "fail"),
        (with_row((1, 0), torch.nan), "fail"),
        (lambda out: 1.1 * out, "fail"),
    ],
)
def test_an_error_that_lies_in_the_padding_is_no_sure_fault(change, verdict):
    mask = torch.tensor([[1] * 8, [0] + [1] * 7])
    found = diff(
        traced(PROMPTS, attention_mask=mask), traced(PROMPTS, attention_mask=mask, change=change)
    )
    assert found.verdict == verdict
    assert ("padding" in (found.tensor("mix").hint or "")) == (verdict == "inconclusive")


def test_calls_that_go_on_from_other_tokens_are_no_sure_fault(tmp_path):
    steps = [[[n] for n in range(20, 26)], [[n] for n in (20, 21, 22, 40, 24, 25)]]
    expected = traced(PROMPTS, steps[0], steps[0])
    traced(PROMPTS, steps[1]).save(tmp_path / "port.safetensors")
    found = diff(expected, tmp_path / "port.safetensors")
    assert (found.verdict, found.doubt[:14]) == ("inconclusive", "from call 2 on")
    scaled = traced(PROMPTS, steps[1], steps[1], change=lambda out: 1.1 * out)
    assert diff(expected, scaled).bad[:1] == ["mix"]


def test_a_fault_in_a_later_call_with_the_same_tokens_fails():
    def scaled_step(out):
        return out * (1.1 if out.shape[1] == 1 else 1)

    step = [[n] for n in range(20, 26)]
    found = diff(traced(PROMPTS, step), traced(PROMPTS, step, change=scaled_step))
    assert found.first_bad == "mix#2"


@pytest.mark.heavy
def test_eager_and_fused_attention_do_not_fail_for_one_padding_token():
    fused = models.decoder("Llama")
    eager = copy.deepcopy(fused)
    eager.config._attn_implementation = "eager"
    traces = []
    for model in (fused, eager):
        with torch.no_grad(), Trace().watch(model) as trace:
            model(torch.tensor(PROMPTS), attention_mask=torch.tensor([[1] * 8, [0] + [1] * 7]))
        traces.append(trace)
    assert diff(*traces).verdict != "fail"


@pytest.mark.heavy
def test_beams_that_come_from_other_parents_are_no_sure_fault():
    model, traces = models.decoder("Llama"), []
    for parents in ([0, 1], [1, 0]):
        with torch.no_grad(), Trace().watch(model) as trace:
            cache = needs("transformers").DynamicCache()
            model(torch.tensor(PROMPTS), **with_cache(model, cache))
            cache.reorder_cache(torch.tensor(parents))
            model(torch.tensor([[5], [5]]), **with_cache(model, cache))
        traces.append(trace)
    found = diff(*traces)
    assert (found.verdict, found.doubt[:14]) == ("inconclusive", "from call 2 on")


def rounded(change=lambda out: out):
    return lambda out: change(out).bfloat16()


def test_a_baselines_padding_neither_hides_a_fault_nor_makes_one():
    def padded(change):
        return traced(PROMPTS, attention_mask=torch.tensor([[1] * 8, [0] + [1] * 7]), change=change)

    expected, plain, other = map(padded, (lambda out: out, rounded(), rounded(with_row((1, 0)))))
    assert (found := diff(expected, other, baseline=plain))
    assert "padding were left out of embed, mix" in str(found)
    assert (
        diff(expected, padded(rounded(lambda out: 1.05 * out)), baseline=other).first_bad == "mix"
    )
    assert diff(expected, padded(rounded(with_row((1, 1)))), baseline=other).first_bad == "mix"


class Wrapper(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.lm, self.other, self.use = models.decoder("Llama"), models.decoder("Llama"), use

    def forward(self, ids, mask):
        return self.use(self, ids, mask)


def prefilled_apart(model, ids, mask):
    cache = model.lm.model(ids[:, :-1], mask[:, :-1], use_cache=True).past_key_values
    return model.lm(ids[:, -1:], mask, **with_cache(model.lm, cache)).logits


INNER_USES = {
    "whole": lambda model, ids, mask: model.lm(ids, mask).logits,
    "head apart": lambda model, ids, mask: model.lm.lm_head(model.lm.model(ids, mask)[0]),
    "prefill apart": prefilled_apart,
    "two": lambda model, ids, mask: (model.lm(ids, mask)[0], model.other(ids, mask.flip(0))[0])[1],
}


@pytest.mark.heavy
@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.parametrize("use", INNER_USES)
def test_padding_is_known_from_the_calls_of_models_inside_the_watched_one(use, is_called, tmp_path):
    exact = Wrapper(INNER_USES[use])
    fused, eager = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    eager.lm.config._attn_implementation = eager.other.config._attn_implementation = "eager"
    paths = [tmp_path / f"{name}.safetensors" for name in ("exact", "eager", "fused")]
    inputs = torch.tensor(PROMPTS), torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    for model, path in zip((exact, eager, fused), paths, strict=True):
        with torch.no_grad(), Trace().watch(model) as trace:
            model(*inputs) if is_called else model.use(model, *inputs)
        trace.save(path)
    found = diff(*paths[:2], baseline=paths[2])
    # What is computed after two calls may have either's padding.
    assert [t.name for t in found.tensors if not t.ok] == ["<output>"] * (
        use == "two" and is_called
    )
    assert not found.bad
    assert "padding were left out" in str(found)
    if not is_called:
        with pytest.raises(ValueError, match="does not remember"):
            replay(exact, paths[1])


@pytest.mark.heavy
def test_other_tokens_are_noticed_in_a_loop_over_an_encoder_and_a_decoder():
    def looped(model, tokens):
        with torch.no_grad(), Trace().watch(model) as trace:
            encoded = model.encoder(torch.tensor([[2, 3, 4]]))[0]
            for count in range(1, len(tokens) + 1):
                ids = torch.tensor([tokens[:count]])
                model.lm_head(model.decoder(ids, encoder_hidden_states=encoded)[0])
        return trace

    model = models.small("encoder-decoder")
    expected, port = looped(model, [0, 5, 6]), looped(model, [0, 5, 6])
    found = diff(expected, port, baseline=looped(model, [0, 5, 7]))
    assert found.doubt.startswith("from call 4 on")
    assert [t.name for t in found.tensors][-1] == "lm_head#2"


@pytest.mark.heavy
def test_the_mask_of_a_later_call_hides_no_real_rows_of_an_earlier_one():
    def masked_by(number):
        def use(model, ids, mask):
            masks = mask, mask.flip(0)
            first, _ = (model.lm.model(ids, each)[0] for each in masks)
            return first * masks[number][..., None]

        model = Wrapper(use)
        with torch.no_grad(), Trace().watch(model) as trace:
            model(torch.tensor(PROMPTS), torch.tensor([[1] * 8, [1] * 5 + [0] * 3]))
        return {**trace, "<output>": trace["<output>"].to_torch(copy=True)}, trace

    (correct, expected), (faulty, _) = masked_by(0), masked_by(1)
    faulty["<output>"][1] = correct["<output>"][1]
    assert diff(expected, correct, baseline=correct)
    assert diff(expected, faulty, baseline=correct).verdict == "inconclusive"


def test_a_row_is_left_out_only_in_the_call_in_which_it_is_padding():
    def twice(model):
        model(torch.tensor(PROMPTS), attention_mask=torch.tensor([[1] * 8, [0] + [1] * 7]))
        model(torch.tensor(PROMPTS))

    expected, faulty = watched(twice, lambda out: out), watched(twice, rounded(with_row((1, 0))))
    found = diff(expected, faulty, baseline=watched(twice, rounded()))
    assert found.bad == ["mix#2", "<output>#2"]


@pytest.mark.parametrize(("real", "bad"), [(0, []), (1, ["mix", "<output>"])])
def test_the_kept_logits_of_a_chunk_are_left_out_if_they_are_padding(real, bad):
    def chunk(change):
        mask = torch.tensor([[1] * 8, [0] * 7 + [real]])
        return traced(PROMPTS, attention_mask=mask, logits_to_keep=1, change=change)

    port = chunk(rounded(with_row((1, 0))))
    assert diff(chunk(lambda out: out), port, baseline=chunk(rounded())).bad == bad


IS_REAL = torch.tensor([[1] * 8, [0] + [1] * 7]).bool()
ATTENDS = IS_REAL[:, None, None] & torch.ones(8, 8).tril().bool()


@pytest.mark.parametrize(
    ("positional", "mask"),
    [
        (True, IS_REAL.long()),
        (False, torch.cat([torch.zeros(2, 3), IS_REAL], 1)),
        (False, torch.cat([IS_REAL, torch.zeros(2, 3)], 1)),
        (False, ATTENDS),
        (False, torch.where(ATTENDS, 0, -1e30)),
    ],
    ids=["by position", "after a cache", "before free slots", "flags for each query", "a bias"],
)
def test_padding_is_found_in_each_form_of_mask(positional, mask):
    def padded(change):
        arguments, keywords = ([mask], {}) if positional else ([], {"attention_mask": mask})
        return watched(lambda model: model(torch.tensor(PROMPTS), *arguments, **keywords), change)

    expected, port = padded(lambda out: out), padded(rounded(with_row((1, 0))))
    assert diff(expected, port).verdict == "inconclusive"
    assert diff(expected, port, baseline=padded(rounded()))
    assert not diff(expected, padded(rounded(with_row((1, 1)))), baseline=port)


def beside_baseline(model, use, change):
    def trace(change):
        hook = model.mix.register_forward_hook(lambda _, __, out: change(out))
        with torch.no_grad(), hook, Trace().watch(model) as trace:
            use(model)
        return trace

    return diff(trace(lambda out: out), trace(rounded(change)), baseline=trace(rounded()))


def bad_beside_baseline(model, use, change):
    return beside_baseline(model, use, change).first_bad


class OwnMask(Lookup):
    def forward(self, ids, pad):
        return super().forward(ids)


class WithDecoder(Lookup):
    config = types.SimpleNamespace(is_encoder_decoder=True)

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(labels)


IDS = torch.tensor(PROMPTS)


@pytest.mark.parametrize(
    ("model", "arguments", "row"),
    [
        (Lookup, [torch.cat([torch.ones(2, 8), torch.zeros(2, 3)], 1)], 7),
        (Lookup, [torch.ones(2, 1, 8, 8).triu(1).bool()], 7),
        (OwnMask, [torch.arange(8).expand(2, 8) >= 6], 0),
    ],
    ids=["a static cache", "flags for hidden keys", "flags for padding"],
)
def test_no_real_token_is_taken_for_padding(model, arguments, row):
    assert bad_beside_baseline(model(), lambda m: m(IDS, *arguments), with_row((1, row))) == "mix"


class WithTarget(Lookup):
    def forward(self, input_ids, attention_mask, target):
        return super().forward(target)


class Scores(Lookup):
    def forward(self, input_ids, attention_mask, count):
        return super().forward(input_ids)[:, :count, 0]


class Joined(Lookup):
    def forward(self, input_ids, attention_mask):
        return super().forward(torch.cat([input_ids, input_ids]))


@pytest.mark.parametrize(
    ("model", "arguments", "change", "verdict"),
    [
        (WithDecoder, [IS_REAL, IDS], with_row((1, 0)), "inconclusive"),
        (WithDecoder, [IS_REAL, IDS], with_row((1, 7)), "fail"),
        (Joined, [IS_REAL], with_row((3, 0)), "inconclusive"),
        (Joined, [IS_REAL], lambda out: 1.05 * out, "fail"),
        (Joined, [torch.ones(2, 8)], with_row((3, 0)), "fail"),
        (Lookup, [{"full": None, "sliding": IS_REAL}], with_row((1, 0)), "pass"),
        (Lookup, [{"full": None, "sliding": IS_REAL}], with_row((1, 7)), "fail"),
        (Lookup, [object()], with_row((1, 0)), "inconclusive"),
        (Lookup, [IS_REAL[:, None]], with_row((1, 0)), "inconclusive"),
        (Lookup, [torch.ones(2, 1, 8)], with_row((1, 0)), "fail"),
        (WithTarget, [IS_REAL, IDS], with_row((1, 0)), "inconclusive"),
        (Lookup, [~ATTENDS], with_row((1, 0)), "inconclusive"),
        (Lookup, [~ATTENDS], with_row((0, 7)), "inconclusive"),
        (
            Lookup,
            [~(IS_REAL[:, None, None] & IS_REAL[:, None, :, None])],
            with_row((0, 3)),
            "inconclusive",
        ),
        (Scores, [IS_REAL, 8], with_row((1, 0)), "inconclusive"),
        (Scores, [IS_REAL, 7], with_row((1, 0)), "inconclusive"),
        (Scores, [IS_REAL, 8], with_row((1, 3)), "fail"),
    ],
)
def test_a_row_that_only_may_be_padding_neither_passes_nor_fails(model, arguments, change, verdict):
    found = beside_baseline(model(), lambda m: [m(IDS, *arguments) for _ in range(3)], change)
    assert found.verdict == verdict


@pytest.mark.parametrize("longest", [6, 8])
def test_a_mask_that_is_true_at_padding_hides_no_real_rows(longest):
    is_pad = torch.arange(8) >= torch.tensor([[longest], [5]])
    ids, scale = IDS.masked_fill(is_pad, 49), torch.where(is_pad, 1, 1.5)[..., None]
    assert not beside_baseline(Lookup(), lambda m: m(ids, is_pad), lambda out: scale * out)


def test_a_chunk_that_is_all_padding_is_left_out():
    def chunks(model):
        model(torch.full((2, 4), 49), torch.zeros(2, 4))
        model(IDS, torch.cat([torch.zeros(2, 4), IS_REAL], 1))

    def changed_in(length):
        return lambda out: out + (out.shape[1] == length)

    def only_padding(model):
        model(torch.full((2, 4), 49), torch.zeros(2, 4))

    assert beside_baseline(Lookup(), chunks, changed_in(4))
    assert bad_beside_baseline(Lookup(), only_padding, changed_in(4)) == "mix"
    assert bad_beside_baseline(Lookup(), chunks, changed_in(8)) == "mix#2"
    assert (
        diff(watched(chunks, changed_in(0)), watched(chunks, changed_in(4))).verdict
        == "inconclusive"
    )


def test_a_batch_that_is_mostly_padding_has_the_limits_of_its_real_rows():
    ids, mask = IDS.repeat(4, 2), torch.arange(16) >= torch.tensor([[0]] + [[15]] * 7)
    assert bad_beside_baseline(Lookup(), lambda m: m(ids, mask), lambda out: 1.005 * out) == "mix"


def test_a_baseline_of_other_tokens_cannot_pass_a_port():
    stale = traced([PROMPTS[0], [40, *PROMPTS[1][1:]]], change=rounded())
    port = traced(PROMPTS, change=rounded())
    assert diff(traced(PROMPTS), port, baseline=stale).verdict == "inconclusive"


@pytest.mark.parametrize(("port", "baseline"), [(40, 20), (20, 40)])
def test_a_baseline_judges_only_the_calls_before_other_tokens(port, baseline):
    expected, correct = traced(PROMPTS, [[20]]), traced(PROMPTS, [[baseline]], change=rounded())
    found = diff(expected, traced(PROMPTS, [[port]], change=rounded()), baseline=correct)
    assert (found.verdict, found.doubt[:14]) == ("inconclusive", "from call 2 on")
    scaled = traced(PROMPTS, [[port]], change=rounded(lambda out: 1.05 * out))
    assert diff(expected, scaled, baseline=correct).first_bad == "mix"


class Decoder(Lookup):
    """It follows its own best tokens."""

    def __init__(self):
        super().__init__()
        self.lm_head = torch.nn.Linear(32, 50)

    def forward(self, inputs_embeds, steps=1):
        for _ in range(steps):
            inputs_embeds = self.embed(self.lm_head(self.mix(inputs_embeds)).argmax(-1))
        return inputs_embeds


@pytest.mark.parametrize(("calls", "steps"), [(4, 1), (1, 4)])
def test_other_tokens_are_noticed_in_embeddings_and_inside_one_call(calls, steps):
    def decoded(seed, best):
        model = Decoder()
        torch.manual_seed(seed)
        rounding = bool(seed) * 0.003 * torch.randn(50)
        ties = [(torch.arange(50) < 2) * 9.0 + 0.01 * (torch.arange(50) == best)]

        def change(_, __, logits):
            tied = logits.index_fill(-1, torch.arange(2), 0) + ties.pop() if ties else logits
            return (tied + rounding).bfloat16() if seed else tied

        model.lm_head.register_forward_hook(change)
        with torch.no_grad(), Trace().watch(model) as trace:
            embeds = torch.ones(1, 1, 32)
            for _ in range(calls):
                embeds = model(embeds, steps)
        return trace

    expected, port, baseline = decoded(0, 1), decoded(1, 0), decoded(2, 0)
    found = diff(expected, port, baseline=baseline, only=["mix", "lm_head"])
    assert (found.verdict, "other tokens" in found.doubt) == ("inconclusive", True)


def in_two_chunks(model, change):
    """The second chunk ends in three tokens of padding."""
    ids, mask = torch.arange(3, 19)[None], torch.arange(16)[None] < 13
    cache = with_cache(model, needs("transformers").DynamicCache())
    layer = model.model.layers[-1].mlp

    def changed(_, __, out):
        return change(out) if "<output>" in trace else out

    with torch.no_grad(), layer.register_forward_hook(changed), Trace().watch(model) as trace:
        for end in (8, 16):
            model(ids[:, end - 8 : end], attention_mask=mask[:, :end].long(), **cache)
    return trace


@pytest.mark.heavy
@pytest.mark.parametrize(("row", "verdict"), [(5, "pass"), (4, "fail")])
def test_a_chunk_after_a_cache_may_end_in_padding(row, verdict):
    model = models.decoder()
    expected, correct, port = (
        in_two_chunks(model, change) for change in (torch.clone, torch.clone, with_row((0, row)))
    )
    assert diff(expected, port, baseline=correct).verdict == verdict
    assert replay(model, port).verdict == verdict


def test_zeros_after_a_cache_of_ones_own_may_be_padding():
    mask = torch.arange(16).expand(2, 16) < 13
    found = beside_baseline(Lookup(), lambda model: model(IDS, mask), with_row((1, 6)))
    assert found.verdict == "inconclusive"


def test_no_row_is_left_out_by_a_mask_that_pads_the_start_of_all_embeddings():
    class Embedded(Lookup):
        def forward(self, x, attention_mask):
            return self.mix(x)

    x, is_pad = torch.randn(2, 8, 32), torch.arange(8) >= torch.tensor([[6], [5]])
    assert not beside_baseline(Embedded(), lambda model: model(x, is_pad), with_row((1, 2)))
