"""Text and chat messages become the token ids that the model was trained on."""

import copy
import types

import numpy as np
import pytest

from tenspan import testing as tt
from tests.support.common import needs
from tests.support.models import TEMPLATE, WORDS, decoder, tokenizer

USER = {"role": "user", "content": "the river"}
REPLY = {"role": "assistant", "content": "café"}
ASKED = "<s> user the river </s> assistant"


def encoded(prompts, words=None):
    golden = tt.record(decoder(), prompts, max_new_tokens=1, tokenizer=words or tokenizer())
    return [" ".join(WORDS[token] for token in prompt) for prompt in golden.prompts.values()]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([USER], [ASKED]),
        ([[USER], "the", [8]], [ASKED, "<s> the", "river"]),
        ({"role": [USER]}, [ASKED]),
        ([USER, REPLY, USER], [f"{ASKED} café </s> user the river </s> assistant"]),
        ([USER | {"content": [{"type": "text", "text": "the river"}]}], [ASKED]),
        ([ASKED], [ASKED]),
        (np.array(["the", "river"]), ["<s> the", "<s> river"]),
        ([np.array([USER])], [ASKED]),
    ],
)
def test_chat_messages_go_through_the_template(prompts, expected):
    assert encoded(prompts) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("adds", "text", "expected"),
    [
        ("<s> $A </s>", "the", "<s> the </s>"),
        ("<s> $A </s>", "<s> the", "<s> the </s>"),
        ("<s> $A </s>", "the </s>", "<s> the </s>"),
        ("<s> $A", "the <s>", "<s> the <s>"),
        ("<s> $A", "<s>", "<s>"),
        ("<s> $A", "", "<s>"),
        ("<s> $A", "<s> <s> the", "<s> <s> the"),
        ("$A", "<s> the", "<s> the"),
    ],
)
def test_a_special_token_that_the_text_has_is_not_added_again(adds, text, expected):
    assert encoded([text], tokenizer(adds)) == [expected]


@pytest.mark.heavy
@pytest.mark.parametrize("given", [lambda column: column, list])
@pytest.mark.parametrize(
    ("cell", "expected"), [("the river", "<s> the river"), ([7, 8], "the river"), ([USER], ASKED)]
)
def test_an_arrow_column_gives_the_prompts_that_it_holds(cell, expected, given):
    column = needs("pyarrow").table({"prompt": [cell, cell]})["prompt"]
    assert encoded(given(column)) == [expected] * 2


def test_a_table_or_a_run_is_not_taken_for_its_prompts():
    (run := tt.Run([[3, 4]])).add(0, [5])
    table = needs("pyarrow").table({"prompt": [[3, 4]]})
    for prompts, words in [(run, "not a Run"), (table, "not a table")]:
        with pytest.raises(TypeError, match=words):
            tt.record("./no-model", prompts)
        with pytest.raises(TypeError, match=words):
            tt.Run(prompts)


@pytest.mark.heavy
def test_a_tokenizer_of_the_tokenizers_library():
    raw = copy.deepcopy(tokenizer().backend_tokenizer)
    assert encoded(["the river"], raw) == ["<s> the river"]
    raw.enable_padding(length=8)
    raw.enable_truncation(2)
    assert encoded(["the river"], raw) == ["<s> the river"]
    assert len(raw.encode("the river")) == 8


@pytest.mark.heavy
def test_any_object_that_encodes_is_a_tokenizer():
    assert encoded(["1234567"], types.SimpleNamespace(encode=lambda text: [len(text)])) == ["the"]


@pytest.mark.heavy
def test_a_template_may_rewrite_a_message():
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content.replace('\\n\\n', ' ') }}")
    paragraphs = USER | {"content": USER["content"].replace(" ", "\n\n")}
    assert paragraphs != USER
    assert encoded([paragraphs], tokenizer(template=template)) == [ASKED]


@pytest.mark.heavy
def test_a_template_that_takes_only_parts_loses_no_text():
    parts = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"
    template = TEMPLATE.replace("{{ m.content }}", parts)
    assert encoded([USER], tokenizer(template=template)) == [ASKED]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "request 0: roles must alternate"),
        ("assistant", "leaves out a user's message"),
    ],
)
def test_a_template_that_cannot_serve(template, words):
    with pytest.raises(ValueError, match=words):
        encoded([USER], tokenizer(template=template))


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        (USER, "one chat message"),
        ([USER, USER], "one conversation or several"),
        ([[USER, REPLY]], "ends with the assistant's message"),
        ([[USER | {"content": [{"type": "image", "url": "a.png"}]}]], "without images"),
        ([[USER | {"images": ["aGk="]}]], "without images"),
        ([[{"role": "user"}]], "not one text"),
        ([[USER | {"role": "User"}]], "the role .User."),
        ({"input_ids": [1, 2], "attention_mask": [1, 1]}, "tokenizer's output"),
        ({"prompt": "the", "model": "llama"}, "a request's body"),
        ([{"prompt": "the"}], "request 0 must be text"),
        (["the", ["the", "river"]], "request 1 must be text"),
        ([None], "request 0 must be text"),
    ],
)
def test_what_is_no_prompt_is_refused_before_the_model_loads(prompts, words):
    with pytest.raises(ValueError, match=words):
        tt.record("./no-model", prompts)


@pytest.mark.parametrize(
    "prompt", ["cut \ud83d", [USER | {"content": "\ude00"}]], ids=["text", "chat"]
)
def test_half_an_emoji_is_refused_before_the_model_loads(prompt):
    with pytest.raises(ValueError, match="request 1 has half of a UTF-16 surrogate pair"):
        tt.record("./no-model", ["whole \U0001f600", prompt])


def test_a_file_or_a_list_of_a_tokenizers_outputs_is_named(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("the river\n")
    with path.open() as lines:
        for prompts in (path, lines):
            with pytest.raises(TypeError, match="not a file"):
                tt.record("./no-model", prompts)
    with pytest.raises(ValueError, match="request 0 is a tokenizer's output"):
        tt.record("./no-model", [{"input_ids": [3, 4], "attention_mask": [1, 1]}])
