"""Models whose logits depend on how they are called."""

import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.models import SIZES, decoder, next_logits, seeded, small

pytestmark = pytest.mark.heavy


def with_decode_steps_changed(change, past=0):
    """A decoder that passes a step's hidden state through `change` after `past` cached tokens."""
    model = decoder()

    def hook(_, args, output):
        hidden = output.last_hidden_state
        if hidden.shape[1] == 1 and output.past_key_values.get_seq_length() > past + 1:
            output.last_hidden_state = change(hidden)

    model.model.register_forward_hook(hook)
    return model


def run_of(prompt):
    (run := tt.Run([prompt], max_new_tokens=3, ignore_eos=True)).add(0, [5, 6, 7])
    return run


def assert_scored_by_whole_passes(model, prompt):
    rows = tt.score(model, run_of(prompt))[0].logits.to_numpy()
    assert abs(rows[-1] - next_logits(decoder(), prompt, [5, 6])).max() < 1e-4


@pytest.mark.parametrize("beam_width", [1, 2])
def test_a_cache_that_is_wrong_from_the_start_leaves_only_score(beam_width):
    model = with_decode_steps_changed(lambda hidden: hidden * 1.05)
    with pytest.raises(ValueError, match=r"other logits with its KV cache than without: .* score"):
        tt.record(model, [[3, 4]], beam_width=beam_width)
    assert_scored_by_whole_passes(model, [3, 4] * 10)


def test_a_cache_that_is_wrong_only_after_a_very_short_prompt_is_found():
    model = decoder()

    def hook(_, args, output):
        hidden = output.last_hidden_state
        if hidden.shape[1] == 1 and 1 < output.past_key_values.get_seq_length() <= 4:
            output.last_hidden_state = 1.05 * hidden

    model.model.register_forward_hook(hook)
    assert len(tt.record(model, [[3, 4, 5, 6]], max_new_tokens=4, ignore_eos=True)[0].tokens) == 4
    with pytest.raises(ValueError, match="other logits with its KV cache than without"):
        tt.record(model, [[3, 4, 5, 6, 7, 8], [3]], max_new_tokens=4)


def test_a_model_that_cannot_decode_is_still_scored():
    assert_scored_by_whole_passes(with_decode_steps_changed(lambda t: t.seen_tokens), [3, 4] * 10)


def test_a_cache_that_differs_late_is_refused_only_at_such_lengths():
    model = with_decode_steps_changed(lambda hidden: hidden * 1.05, past=16)
    assert len(tt.record(model, [[3, 4]], max_new_tokens=12, ignore_eos=True)[0].tokens) == 12
    assert_scored_by_whole_passes(model, [3, 4] * 5)
    with pytest.raises(
        ValueError, match=r"end of request \d, beam 0, LlamaForCausalLM gives other logits"
    ):
        tt.record(model, [[3], [3, 4]], max_new_tokens=24, ignore_eos=True)
    with pytest.raises(
        ValueError, match="end of request 0, beam 0, LlamaForCausalLM gives other logits"
    ):
        tt.score(model, run_of([3, 4] * 10))


def test_logits_that_depend_on_the_length_of_the_pass_are_refused():
    model = decoder()
    model.model.norm.register_forward_hook(lambda _, args, out: out * (1 + out.shape[1] / 100))
    with pytest.raises(ValueError, match="lets a token see later ones"):
        tt.score(model, run_of([3, 4]))


def test_a_model_that_masks_only_without_a_cache_is_scored_step_by_step():
    sizes = {"src_vocab_size": 64, "tgt_vocab_size": 64, "d_model": 32, "init_std": 0.2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    config = needs("transformers").FSMTConfig(langs=["en", "de"], **sizes)
    model = seeded("FSMTForConditionalGeneration", config)
    torch, fed = needs("torch"), [config.decoder_start_token_id, 9, 8, 7, 6]
    (run := tt.Run([[3, 4, 5]], max_new_tokens=4)).add(0, fed[1:])
    golden = tt.score(model, run, precisions=["fp32"])
    off = run.blank()
    off.add(0, fed[1:], logits=golden[0].logits.to_numpy() * 1.01)
    assert tt.verify(golden, off, "fp32").noise_ratio > 100  # The twins are masked too.
    for step, row in enumerate(golden[0].logits.to_torch()):
        earlier = torch.tensor([fed[: step + 1]])
        alone = model(torch.tensor([[3, 4, 5]]), decoder_input_ids=earlier, use_cache=False)
        assert (row - alone.logits[0, -1]).abs().max() < 1e-4


def test_a_model_that_sees_later_tokens_is_refused():
    sizes = {"vocab_size": 64, "d_model": 32, "n_layer": 2, "n_head": 2, "d_inner": 32}
    model = seeded("XLNetLMHeadModel", needs("transformers").XLNetConfig(**sizes))
    (run := tt.Run([[3, 4]], max_new_tokens=2)).add(0, [5, 6])
    for call in (lambda: tt.score(model, run), lambda: tt.record(model, [[3, 4]])):
        with pytest.raises(ValueError, match="XLNetLMHeadModel lets a token see later ones"):
            call()


def test_layers_that_share_keys_and_values_do_so_in_every_pass():
    sizes = SIZES | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16}
    sizes |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "laurel_rank": 8}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    config = needs("transformers").Gemma3nTextConfig(activation_sparsity_pattern=[0.0] * 4, **sizes)
    config.use_cache = False
    model = seeded("Gemma3nForCausalLM", config)
    decoded = tt.record(model, [[3, 4, 7, 2, 9]], max_new_tokens=8, ignore_eos=True, precisions=())
    report = tt.verify(tt.score(model, decoded, precisions=["fp32"]), decoded, "fp32")
    assert not report.failures
    assert report.noise_ratio > 0.05  # Twins of another model would have a huge noise.


def sizes_of_both_sides(**sizes):
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    return sizes | {"vocab_size": 64, "d_model": 32, "init_std": 0.2}


def test_a_short_prompt_does_not_leave_bigbird_with_dense_attention():
    sizes = sizes_of_both_sides(block_size=4, num_random_blocks=1, decoder_start_token_id=0)
    config = needs("transformers").BigBirdPegasusConfig(**sizes)
    model, fresh = (seeded("BigBirdPegasusForConditionalGeneration", config) for _ in range(2))
    long = [*range(3, 63)]
    golden = tt.record(model, [[3, 4], long], max_new_tokens=2)
    expected = next_logits(fresh, long, [])
    assert abs(golden[1].logits.to_numpy()[0] - expected).max() < 1e-4
    assert abs(next_logits(model, long, []) - expected).max() < 1e-4
    assert tt.verify(golden, golden, "bf16").calibrated


def test_a_prompt_may_fill_an_encoder_whose_limit_has_another_name():
    sizes = sizes_of_both_sides(max_encoder_position_embeddings=16, attention_window=4)
    model = seeded("LEDForConditionalGeneration", needs("transformers").LEDConfig(**sizes))
    golden = tt.record(model, [[*range(3, 19)]], max_new_tokens=12, ignore_eos=True)
    assert tt.verify(tt.score(model, golden), golden, "fp16").failures == []


def test_the_twins_of_an_encoder_decoder_have_its_virtual_tokens():
    peft, prompts = needs("peft"), [[3, 4, 7, 2], [5, 6, 3]]
    tuning = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(small("encoder-decoder"), tuning)
    golden = tt.record(model, prompts, max_new_tokens=8, ignore_eos=True, precisions=["fp16"])
    untuned = tt.score(small("encoder-decoder"), golden, precisions=())
    report = tt.verify(golden, untuned, "fp16")
    assert report.verdict == "fail"
    assert report.noise_ratio > 10
    assert "a lost window" not in tt.verify(golden, golden, "fp16").blind_to
