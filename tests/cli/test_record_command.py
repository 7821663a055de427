"""`tenspan record`."""

import json

import pytest
from typer.testing import CliRunner

from tenspan import testing as tt
from tenspan.cli.app import app
from tests.support.models import decoder, small, tokenizer
from tests.support.runs import assert_same, edited


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, code=0, **environment):
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False, env=environment)
    assert done.exit_code == code, done.output
    return done.output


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
        ("out --score run --prompt-field x", b"a", "only with --prompts"),
        ("p/out --prompts p", b"a", "file"),
        ("p --prompts p", b"a", "this is a file"),
        ("run --score run", b"a", "would replace the run"),
        (
            "run --score run/run.safetensors",
            b"a",
            "would replace the run",
        ),
    ],
)
def test_bad_input_exits_2_before_any_model_is_loaded(options, data, words, tmp_path):
    (tmp_path / "p").write_bytes(data)
    tt.Run([[1]]).save("run")
    assert words in run(f"record ./model {options}", code=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["run.safetensors", "meta.json", "log_probs.npy"])
def test_a_users_file_in_the_destination_is_kept(name, tmp_path):
    (tmp_path / "out").mkdir()
    (own := tmp_path / "out" / name).write_text("mine")
    (tmp_path / "p").write_text("the")
    decoder().save_pretrained("model")
    tokenizer().save_pretrained("model")
    done = CliRunner().invoke(app, ["record", "model", "out", "--prompts", "p"])
    assert own.read_text() == "mine"
    assert name in done.output if done.exit_code else tt.Run.load("out").prompts == {0: [1, 7]}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_the_command_records_and_scores(kind, tmp_path):
    (model := small(kind)).save_pretrained("model")
    tokenizer("$A").save_pretrained("words")
    (tmp_path / "prompts.txt").write_text("\ufeffassistant\r\n\r\nx user the </s>\r\n")

    assert "tokenizer" in run("record model golden --prompts prompts.txt", code=2)
    run("record model golden --prompts prompts.txt --tokenizer words --max-new-tokens 3")
    model.generation_config.eos_token_id = [1, 2]  # The text holds the tokenizer's end token.
    recorded = tt.record(model, [[5], [3, 4, 7, 2]], max_new_tokens=3)
    assert_same(tt.Run.load("golden"), recorded.compact())
    run("record model full --prompts prompts.txt --tokenizer words --max-new-tokens 3 --full")
    assert_same(tt.Run.load("full"), recorded)
    run("record model scored --score golden")
    assert tt.Run.load("scored").scored
    run("verify scored golden --policy fp32")
    golden = tt.Run.load("golden")
    edited(golden, lambda found: found.update(tokens=[4] * len(found["tokens"]))).save("run")
    assert "got 'user' (4)" in run("verify golden run --tokenizer words", code=1)
    (tmp_path / "model" / "model.safetensors").write_bytes(b"broken")
    assert "cannot load the model" in run("record model scored --score golden", code=2)


@pytest.mark.heavy
def test_chat_messages_are_recorded_with_a_bar_only_on_a_terminal(tmp_path):
    decoder().save_pretrained("model")
    tokenizer().save_pretrained("model")
    line = json.dumps({"messages": [{"role": "user", "content": "café"}]})
    (tmp_path / "chats.jsonl").write_text(f"{line}\n{line}\n")
    command = "record model golden --prompts chats.jsonl --max-new-tokens 2"
    assert run(command) == "wrote golden (requests: 2, new tokens: 4)\n"
    assert tt.Run.load("golden").prompts == {0: [1, 4, 9, 2, 5], 1: [1, 4, 9, 2, 5]}
    assert "1/2" in run(f"{command} --precision none", FORCE_COLOR="1", TERM="xterm")
    assert tt.verify(*[tt.Run.load("golden")] * 2, "bf16").calibrated is False
    assert "noise" in run(f"{command} --precision fp32,w8a8", FORCE_COLOR="1", TERM="xterm")
    assert tt.verify(*[tt.Run.load("golden")] * 2, "w8a8").calibrated
