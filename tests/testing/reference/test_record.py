"""Recording and scoring with Hugging Face models: small seeded ones, so nothing is downloaded."""

import numpy as np
import pytest

from tenspan import testing as tt
from tenspan.testing.runs import context_top_rows_of
from tests.support.common import needs
from tests.support.models import assert_greedy, decoder, next_logits, seeded, small, tokenizer
from tests.support.runs import assert_same, edited, kinds, log_softmax, parts

pytestmark = pytest.mark.heavy
PROMPTS = [[5], [3, 4, 7, 2]]


@pytest.fixture(params=["decoder", "encoder-decoder"])
def model(request):
    return small(request.param)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_greedy_decoding_ignores_the_models_settings(model, ignore_eos):
    end_id = int(next_logits(model, PROMPTS[1], []).argmax())
    settings = model.train().generation_config
    settings.update(do_sample=True, repetition_penalty=5.0, num_beams=2, eos_token_id=[end_id, 1])
    settings.min_new_tokens = 4
    golden = tt.record(model, PROMPTS, max_new_tokens=5, ignore_eos=ignore_eos)
    assert model.generation_config is settings
    assert model.training

    for request, prompt in enumerate(PROMPTS):
        tokens, rows = [], []
        while len(tokens) < 5 and (ignore_eos or not {end_id, 1} & {*tokens}):
            rows.append(next_logits(model.eval(), prompt, tokens))
            tokens.append(int(rows[-1].argmax()))
        found = parts(golden[request])
        assert found["tokens"] == tokens
        np.testing.assert_allclose(found["logits"], rows, atol=1e-4)
        np.testing.assert_allclose(found["log_probs"], log_softmax(rows).max(1), atol=1e-4)
        if not model.config.is_encoder_decoder:
            context = [next_logits(model, prompt[: n + 1], []) for n in range(len(prompt))]
            np.testing.assert_allclose(found["context_logits"], context, atol=1e-4)
    assert tt.verify(tt.score(model, edited(golden, keep=())), golden, "fp32")


def stopped_at(model, golden, count, **settings):
    run = tt.Run(golden.prompts, **{"max_new_tokens": 6, "ignore_eos": True} | settings)
    tokens, prompt = golden[0].tokens[:count], golden.prompts[0]
    rows = [next_logits(model, prompt, tokens[:n]) for n in range(count)]
    run.add(0, tokens, logits=np.stack(rows))
    return run


@pytest.mark.parametrize(("count", "failures"), [(4, {"length"}), (5, set())])
def test_an_engine_may_stop_when_the_models_context_is_full(count, failures):
    model = small("decoder")  # It has 16 positions.
    golden = tt.record(model, [[2] * 11], max_new_tokens=6, ignore_eos=True)
    run = stopped_at(model, golden, count)
    assert kinds(tt.verify(golden, run, "fp32")) == failures
    run = stopped_at(model, golden, count, max_new_tokens=50, ignore_eos=False, end_id=1)
    assert 1 not in run[0].tokens
    assert kinds(tt.verify(tt.score(model, run), run, "fp32")) == failures


def test_beams_may_stop_when_the_models_context_is_full():
    model, prompts = small("decoder"), [[2, 3, 4] * 4, [5, 6] * 6, [7] * 12]
    golden = tt.record(model, prompts, max_new_tokens=5, beam_width=3)
    shorter, run = tt.record(model, prompts, max_new_tokens=4, beam_width=3), golden.blank()
    for (request, beam), output in shorter.outputs.items():
        run.add(request, output.tokens, beam=beam, log_probs=output.log_probs)
    assert tt.verify(golden, run, "fp32").verdict != "fail"


@pytest.mark.parametrize("family", ["Bart", "Mpt"])
def test_a_decoders_own_limit_on_positions_is_its_context(family):
    transformers, sizes = needs("transformers"), {"vocab_size": 8, "d_model": 16}
    if family == "Bart":
        ids = {"forced_eos_token_id": None, "max_position_embeddings": 8}
        config = transformers.BartConfig(encoder_layers=1, decoder_layers=1, **sizes, **ids)
        model = seeded("BartForConditionalGeneration", config)
    else:
        config = transformers.MptConfig(n_heads=2, n_layers=1, max_seq_len=8, **sizes)
        model = seeded("MptForCausalLM", config)
    options = {"ignore_eos": True, "precisions": ()}
    with pytest.raises(ValueError, match="9 positions"):
        tt.record(model, [[3]], max_new_tokens=9, **options)
    golden = tt.record(model, [[3]], max_new_tokens=8, **options)
    for count, failures in ((6, {"length"}), (7, set())):
        run = golden.blank()
        run.add(0, golden[0].tokens[:count], logits=golden[0].logits[:count])
        assert kinds(tt.verify(golden, run, "fp32")) == failures


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[::-1], PROMPTS[1:]])
def test_an_empty_output_leaves_a_scored_golden_whole_when_it_is_saved(model, prompts, tmp_path):
    recorded = tt.record(model, prompts, max_new_tokens=3, ignore_eos=True, precisions=())
    run = recorded.blank()
    for (request, _), output in recorded.outputs.items():
        count = 3 * request
        run.add(request, output.tokens[:count], logits=output.logits[:count])
    golden = tt.score(model, run, precisions="bf16")
    for kept, folder in ((golden, tmp_path / "full"), (golden.compact(), tmp_path / "compact")):
        kept.save(folder)
        loaded = tt.Run.load(folder)
        assert kinds(tt.verify(loaded, run, "bf16")) >= {"length"}
        for request in () if model.config.is_encoder_decoder else run.prompts:
            assert "bf16" in context_top_rows_of(loaded, request).twins


def test_a_scored_run_that_goes_past_the_models_only_end_token_gets_a_note():
    model = small("decoder")
    golden = tt.record(model, [[2, 3]], max_new_tokens=6, ignore_eos=True)
    model.generation_config.eos_token_id = end = golden[0].tokens[0]
    unused = min({*range(8)} - {*golden[0].tokens})
    for settings in ({"ignore_eos": False, "end_id": unused}, {}):
        run = stopped_at(model, golden, 6, **settings)
        report = tt.verify(tt.score(model, run, precisions=()), run, "fp32")
        has_note = f"past the model's end token {end}" in " ".join(str(report).split())
        assert has_note == bool(settings)


def refusing(self, parents):
    raise ValueError("no beams with this cache")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reorder", [None, lambda self, parents: None, refusing])
def test_beams_are_those_of_a_plain_search(model, reorder, place, tmp_path, monkeypatch):
    """It is so even where the cache does not follow the beams, as a recurrent state may not."""
    if reorder:
        monkeypatch.setattr(needs("transformers").cache_utils.Cache, "reorder_cache", reorder)
    golden = tt.record(
        model, PROMPTS, max_new_tokens=4, beam_width=3, ignore_eos=True, device=place
    )
    for request, prompt in enumerate(PROMPTS):
        beams = [(0, [])]
        for _ in range(4):
            longer = [
                (total + log_prob, [*tokens, token])
                for total, tokens in beams
                for token, log_prob in enumerate(log_softmax(next_logits(model, prompt, tokens)))
            ]
            beams = sorted(longer, reverse=True)[:3]
        found = [golden[request, beam] for beam in range(3)]
        assert [output.tokens for output in found] == [tokens for _, tokens in beams]
        assert [o.cum_log_prob for o in found] == pytest.approx([t for t, _ in beams], abs=1e-4)
    golden.save(tmp_path)
    assert_same(tt.Run.load(tmp_path), golden)


def test_another_dtype_leaves_the_callers_model(model):
    golden = tt.record(model, PROMPTS, max_new_tokens=2, dtype="bfloat16")
    assert (golden[0].logits.dtype.name, str(model.dtype)) == ("bfloat16", "torch.float32")


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ([], {}, "no prompts"),
        ([[]], {}, "empty prompt"),
        ([[8]], {}, "knows 0 to 7"),
        ([[2] * 10], {"max_new_tokens": 8}, "17 positions"),
        (["text"], {}, "tokenizer"),
        ([[2]], {"dtype": "int8"}, "not int8"),
        ([[2]], {"beam_width": 0}, "beam_width"),
        ([[2]], {"beam_width": 9, "max_new_tokens": 1}, "only 8 possible outputs"),
    ],
)
def test_what_cannot_be_recorded(prompts, options, words):
    with pytest.raises(ValueError, match=words):
        tt.record(small("decoder"), prompts, **options)


def generated(model, run, **options):
    """What transformers itself generates for the prompts of `run`."""
    for request, prompt in run.prompts.items():
        ids = needs("torch").tensor([prompt])
        sequence = model.generate(
            input_ids=ids, attention_mask=ids >= 0, max_new_tokens=run.max_new_tokens, **options
        )[0]
        run.add(request, sequence[1 if model.config.is_encoder_decoder else len(prompt) :])
    return run


@pytest.fixture
def two_ends():
    """A model whose second end token is the third token of its output for request 1."""
    model = decoder()
    free = generated(model, tt.Run(PROMPTS, max_new_tokens=6))
    unused = max(set(range(64)) - {*free[0].tokens, *free[1].tokens})
    model.generation_config.eos_token_id = [unused, free[1].tokens[2]]
    return model, free


def test_an_end_token_that_the_tokenizer_lacked_is_skipped():
    model = decoder()
    model.generation_config.eos_token_id = [2, None]
    assert tt.record(model, PROMPTS, max_new_tokens=1, precisions=()).end_ids == (2,)


def test_every_end_token_ends_an_output(two_ends):
    model, free = two_ends
    golden = tt.record(model, PROMPTS, max_new_tokens=6)
    assert list(golden.end_ids) == model.generation_config.eos_token_id
    assert golden[1].tokens == free[1].tokens[:3]
    own = generated(model, golden.blank())
    tt.verify(golden, own, "fp32").check()
    assert kinds(tt.verify(golden, free, "fp32")) == {"length"}


def test_the_token_that_ends_a_turn_ends_an_output_though_the_config_leaves_it_out():
    model, chat = decoder(eos_token_id=0), [{"role": "user", "content": "the river"}]
    model.lm_head.bias = needs("torch").nn.Parameter(needs("torch").zeros(model.vocab_size))
    model.lm_head.bias.data[2] = 50  # The template ends each turn with this token.
    options = {"tokenizer": tokenizer(), "max_new_tokens": 4}
    golden = tt.record(model, [chat], **options)
    assert (golden.end_ids, golden[0].tokens) == ((0, 2), [2])
    run = golden.blank()
    run.add(0, [2] * 4)
    assert kinds(tt.verify(golden, run, "fp32")) == {"length"}
    assert tt.record(model, ["the river"], **options).end_ids == (0,)
    model.generation_config = needs("transformers").GenerationConfig()
    assert tt.record(model, [chat], **options).end_ids == (0, 2)
    assert tt.record(decoder(), [chat], **options).end_ids == ()


def test_every_end_token_ends_a_beam(two_ends):
    model, _ = two_ends
    golden = tt.record(model, PROMPTS, max_new_tokens=6, beam_width=3)
    best = generated(model, golden.blank(), num_beams=3, length_penalty=0.0)
    assert golden[1].tokens == best[1].tokens
    assert golden[1].tokens[-1] == golden.end_ids[1]
    assert not any({*golden.end_ids} & {*golden[key].tokens[:-1]} for key in golden)


def test_scoring_completes_the_end_tokens_of_a_run_that_states_one(two_ends):
    model, free = two_ends
    ends = tuple(model.generation_config.eos_token_id)
    assert tt.score(model, edited(free, end_id=ends[0])).end_ids == ends
    assert tt.score(model, free).end_ids == ()


@pytest.mark.parametrize("beam_width", [1, 3])
def test_a_forced_first_token_is_kept(beam_width):
    model = small("encoder-decoder")
    forced = int(next_logits(model, PROMPTS[1], [])[2:].argmin()) + 2
    model.generation_config.forced_bos_token_id = forced
    golden = tt.record(model, PROMPTS, max_new_tokens=4, beam_width=beam_width)
    search = {"num_beams": 3, "length_penalty": 0.0} if beam_width > 1 else {}
    own = generated(model, golden.blank(), **search)
    assert [golden[r].tokens for r in range(2)] == [own[r].tokens for r in range(2)]
    assert {golden[key].tokens[0] for key in golden} == {forced}
    assert golden.meta["forced_tokens"] == tt.score(model, own).meta["forced_tokens"] == [forced]
    first_row = parts(golden[1])["logits"][0]
    np.testing.assert_allclose(first_row, next_logits(model, PROMPTS[1], []), atol=1e-4)


@pytest.mark.parametrize("method", ["lora", "prompt tuning", "prefix tuning"])
def test_a_peft_model_is_recorded_and_left_as_it_was(method):
    peft, base = needs("peft"), decoder()
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5),
        "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix tuning": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    settings = base.generation_config
    settings.update(repetition_penalty=5.0, max_new_tokens=9)
    model = peft.get_peft_model(base, config).train()

    golden = tt.record(model, PROMPTS, max_new_tokens=4)
    scored = tt.score(model, golden)
    assert base.generation_config is model.generation_config is settings
    assert all(module.training for module in model.modules())
    assert model.generate(input_ids=needs("torch").tensor([[5]])).shape == (1, 10)
    for run in (golden, scored):
        assert_greedy(run[1], model.eval(), PROMPTS[1])
        assert len(run[1].context_logits) == len(PROMPTS[1])


def test_a_model_that_fails_is_left_as_it_was():
    model = decoder().train()
    settings = model.generation_config
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tt.record(model, PROMPTS)
    assert model.generation_config is settings
    assert model.training


def test_one_beams_prompt_logits_exist_at_a_time():
    model, storages, alive = decoder(), [], []
    weak_reference = needs("torch.multiprocessing.reductions").StorageWeakRef

    def count(module, inputs, logits):
        if logits.shape[1] >= 20:
            storages.append(weak_reference(logits.untyped_storage()))
            alive.append(len(logits) + sum(not each.expired() for each in storages[:-1]))

    model.lm_head.register_forward_hook(count)
    golden = tt.record(model, [list(range(20))], max_new_tokens=3, beam_width=4, precisions=())
    assert alive == [1] * 4
    assert len({golden[key].context_logits.ptr for key in golden}) == 1


def test_progress_is_told_of_each_request():
    model, calls = decoder(), []
    golden = tt.record(model, {"a": [3], "b": [4]}, progress=lambda *call: calls.append(call))
    tt.score(model, golden, progress=lambda *call: calls.append(call[:2]))
    recording = [(0, 2, "request 'a'"), (1, 2, "request 'b'"), (0, 1, "noise")]
    assert calls == [*recording, (0, 2), (1, 2), (0, 1)]


def test_a_table_that_the_model_casts_itself_is_left_as_it_was():
    sizes = {"vocab_size": 64, "n_embd": 32, "n_head": 2, "n_layer": 1, "dff": 32}
    model = seeded("CTRLLMHeadModel", needs("transformers").CTRLConfig(**sizes))
    before = model.transformer.pos_encoding.clone()
    tt.record(model, [[3, 4, 5]], max_new_tokens=3, precisions=["bf16"])
    assert model.transformer.pos_encoding.dtype == before.dtype
    assert model.transformer.pos_encoding.equal(before)
