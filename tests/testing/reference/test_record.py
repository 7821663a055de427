"""Recording and scoring with Hugging Face models: small seeded ones, so nothing is downloaded."""

import numpy as np
import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tenspan.cli.record import read_prompts
from tests.support.common import needs
from tests.support.runs import assert_same, edited, log_softmax, parts

PROMPTS = [[5], [3, 4, 7, 2]]
WORDS = ["pad", "end", "the", "river", "café", "froze", "early", "unknown"]


def small(kind):
    torch, transformers = needs("torch"), needs("transformers")
    torch.manual_seed(3)
    ids = {"vocab_size": 8, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 1}
    if kind == "decoder":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
        config = transformers.GPT2Config(initializer_range=0.5, **sizes, **ids)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **ids)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.fixture(params=["decoder", "encoder-decoder"])
def model(request):
    return small(request.param)


def next_logits(model, prompt, tokens):
    """Without a cache, and without `generate`."""
    batch = needs("torch").tensor
    if model.config.is_encoder_decoder:
        result = model(batch([prompt]), decoder_input_ids=batch([[0, *tokens]]))
    else:
        result = model(batch([prompt + tokens]))
    return result.logits[0, -1].detach().numpy()


@pytest.mark.heavy
class TestModels:
    @pytest.mark.parametrize("ignore_eos", [False, True])
    def test_greedy_decoding_ignores_the_models_settings(self, model, ignore_eos):
        end_id = int(next_logits(model, PROMPTS[1], []).argmax())
        settings = model.train().generation_config
        settings.update(
            do_sample=True, repetition_penalty=5.0, num_beams=2, eos_token_id=[end_id, 1]
        )
        settings.min_new_tokens = 4
        golden = tt.record(model, PROMPTS, max_new_tokens=5, ignore_eos=ignore_eos)
        assert model.generation_config is settings
        assert model.training

        for request, prompt in enumerate(PROMPTS):
            tokens, rows = [], []
            while len(tokens) < 5 and (ignore_eos or end_id not in tokens):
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

    def test_beams_are_those_of_a_plain_search(self, model, tmp_path):
        golden = tt.record(model, PROMPTS, max_new_tokens=4, beam_width=3, ignore_eos=True)
        for request, prompt in enumerate(PROMPTS):
            beams = [(0, [])]
            for _ in range(4):
                longer = [
                    (total + log_prob, [*tokens, token])
                    for total, tokens in beams
                    for token, log_prob in enumerate(
                        log_softmax(next_logits(model, prompt, tokens))
                    )
                ]
                beams = sorted(longer, reverse=True)[:3]
            found = [golden[request, beam] for beam in range(3)]
            assert [output.tokens for output in found] == [tokens for _, tokens in beams]
            assert [o.cum_log_prob for o in found] == pytest.approx([t for t, _ in beams], abs=1e-4)
        golden.save(tmp_path)
        assert_same(tt.Run.load(tmp_path), golden)

    def test_another_dtype_leaves_the_callers_model(self, model):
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
        ],
    )
    def test_what_cannot_be_recorded(self, prompts, options, words):
        with pytest.raises(ValueError, match=words):
            tt.record(small("decoder"), prompts, **options)

    def test_the_command_records_and_scores(self, model, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        tokenizers = needs("tokenizers")
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "unknown")
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        needs("transformers").PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
            "words"
        )
        model.save_pretrained("model")
        (tmp_path / "prompts.txt").write_text("\ufefffroze\r\n\r\nriver café x the\r\n")

        assert "tokenizer" in run("record model golden --prompts prompts.txt", code=2)
        run("record model golden --prompts prompts.txt --tokenizer words --max-new-tokens 3")
        assert_same(tt.Run.load("golden"), tt.record(model, PROMPTS, max_new_tokens=3))
        run("record model scored --score golden")
        assert tt.Run.load("scored").scored
        run("verify scored golden --policy fp32")
        edited(tt.Run.load("golden"), lambda found: found.update(tokens=[4] * 3)).save("run")
        assert "got 'café' (4)" in run("verify golden run --tokenizer words", code=1)
        (tmp_path / "model" / "model.safetensors").write_bytes(b"broken")
        assert "cannot load the model" in run("record model scored --score golden", code=2)


def run(command, code=0):
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


@pytest.mark.parametrize(
    "text",
    ["a é\n  b", "a é\r\n  b\r\n", "a é\r  b\r", "\ufeffa é\n  b\n", "\n \na é \t\n\n  b\n\n"],
)
def test_a_prompts_file_as_people_save_it(text, tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(text.encode())
    assert read_prompts(path) == ["a é", "  b"]


def test_a_repeated_id_drops_no_prompt(tmp_path):
    (path := tmp_path / "prompts.json").write_text('{"a": "one", "a": "two"}')
    with pytest.raises(ValueError, match="names 'a' twice"):
        read_prompts(path)


def test_json_keeps_a_prompt_exactly(tmp_path):
    (path := tmp_path / "prompts.json").write_text('\ufeff["a\\nb ", [1, 2]]')
    assert read_prompts(path) == ["a\nb ", [1, 2]]


@pytest.mark.parametrize(
    ("options", "data", "words"),
    [
        ("out", b"a", "either"),
        ("out --prompts p --score run", b"a", "either"),
        ("out --prompts nowhere", b"a", "No such file"),
        ("out --prompts p", b" \r\n", "no prompts"),
        ("out --prompts p", "é".encode("cp1252"), "not UTF-8"),
        ("out --prompts p", "a".encode("utf-16-le"), "not UTF-8"),
        ("out --prompts p --max-new-tokens 0", b"a", "at least 1"),
        ("out --prompts p --pad-id 0", b"a", "only with --score"),
        ("out --score run --beam-width 2", b"a", "only with --prompts"),
        ("p --prompts p", b"a", "this is a file"),
        ("run --score run", b"a", "would replace the run"),
        (
            "run --score run/run.safetensors",
            b"a",
            "would replace the run",
        ),
    ],
)
def test_bad_input_exits_2_before_any_model_is_loaded(options, data, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p").write_bytes(data)
    tt.Run([[1]]).save("run")
    assert words in run(f"record ./model {options}", code=2)
    assert not (tmp_path / "out").exists()
