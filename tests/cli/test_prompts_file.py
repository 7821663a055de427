"""A prompts file gives the same prompts however it was saved, or a refusal that names the cause."""

import json

import pytest

from tenspan.cli.prompts_file import read_prompts

TWO = ["The river, frozen", "Café"]
CHAT = [{"role": "user", "content": "Hi"}]
MESSAGES = json.dumps(CHAT)


@pytest.fixture
def read(tmp_path):
    def read(name, text, field=None):
        (path := tmp_path / name).write_bytes(text.encode())
        return read_prompts(path, field)

    return read


@pytest.mark.parametrize(
    "text",
    ["a é\n  b", "a é\r\n  b\r\n", "a é\r  b\r", "\ufeffa é\n  b\n", "\n \na é \t\n\n  b\n\n"],
)
def test_a_text_file_as_people_save_it(text, read):
    assert read("p.txt", text) == ["a é", "  b"]


def test_text_may_mention_what_other_formats_hold(read):
    lines = ["Write a poem, text, or essay", '{"a": 1}', "[1] is a footnote"]
    assert read("p.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '["The river, frozen", "Caf\\u00e9"]'),
        ("p.json", '[{"id": 7, "prompt": "The river, frozen"}, {"text": "Café"}]'),
        ("p.json", '{"prompts": ["The river, frozen", "Café"]}'),
        ("p.json", '{"model": "m", "prompt": ["The river, frozen", "Café"], "max_tokens": 5}'),
        ("p.json", '{"prompt": "The river, frozen"}\n{"prompt": "Café"}\n'),
        ("p.JSONL", '\ufeff{"prompt": "The river, frozen", "n": 1}\r\n\r\n"Café"'),
        ("p.jsonl", '{"custom_id": "a", "body": {"prompt": "The river, frozen"}}\n"Café"'),
        ("p.jsonl", '[\n {"prompt": "The river, frozen"},\n {"prompt": "Café"}\n]\n'),
        ("p.csv", 'id,prompt\n1,"The river, frozen"\n2,Café\n'),
        ("p.csv", '\ufeff"Prompt "\r\n"The river, frozen"\r\n\r\nCafé'),
        ("p.csv", "sep=;\nid;text\n1;The river, frozen\n;\n2;Café;\n"),
        ("p.csv", 'My prompts,\n,\nid,prompt\n1,"The river, frozen"\nid,prompt\n2,Café\n'),
        ("p.csv", 'id, prompt\n1, "The river, frozen"\n2, Café\n'),
        ("p.csv", "sep=;\r\nprompt\r\nThe river, frozen\r\nCafé\r\n"),
        ("p.csv", "sep=|\nid|prompt\n1|The river, frozen\n2|Café\n"),
        ("p.tsv", "prompt\nThe river, frozen\nCafé\n"),
        ("p.tsv", "prompt\tid\nThe river, frozen\t1\nCafé\t2\n"),
    ],
)
def test_every_format_gives_the_same_prompts(name, text, read):
    assert read(name, text) == TWO


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.json", '\ufeff["a\\nb ", [1, 2]]', ["a\nb ", [1, 2]]),
        ("p.json", f'{{"a": "one", "b": {MESSAGES}}}', {"a": "one", "b": CHAT}),
        ("p.json", MESSAGES, CHAT),
        ("p.json", f'{{"model": "m", "messages": {MESSAGES}, "stop": "x"}}', [CHAT]),
        ("p.json", '{"input_ids": [1, 2], "attention_mask": [1, 1]}', [[1, 2]]),
        ("p.json", '{"input_ids": [[1, 2], [3]], "attention_mask": [[1, 1], [1]]}', [[1, 2], [3]]),
        ("p.jsonl", f'[4, 7]\n{MESSAGES}\n{{"messages": {MESSAGES}}}', [[4, 7], CHAT, CHAT]),
        ("p.jsonl", '{"prompt": "a\u2028b"}', ["a\u2028b"]),
        ("p.csv", 'prompt\r\n" a ""b""\r\nc "\r\n', [' a "b"\nc ']),
        ("p.csv", 'input_ids\n"[1, 2]"\n', [[1, 2]]),
        ("p.csv", "prompt\n[1] is a note [2]\n", ["[1] is a note [2]"]),
        ("p.csv", 'prompt\n"```py\nx\n```"\n', ["```py\nx\n```"]),
        pytest.param("p.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000], id="long"),
    ],
)
def test_a_prompt_is_kept_exactly(name, text, expected, read):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "Question,text\nWhy?,Because\n"),
        ("p.jsonl", '{"question": "Why?", "text": "Because"}'),
        ("p.json", '{"question": "Why?", "text": "Because"}'),
    ],
)
def test_the_field_can_be_named(name, text, read):
    assert read(name, text, "question") == ["Why?"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b"}\n', "looks like JSON"),
        ("p", '[\n "a",\n "b"\n]', "looks like JSON"),
        ("p.txt", "id,prompt\n1,a\n", "looks like a table"),
        ("p.yaml", "- a\n- b\n", "format is not read"),
        ("p.json", "[]", "no prompts"),
        ("p.json", '"a"', "single JSON value"),
        ("p.json", "[1, 2]", "item 0 holds 1"),
        ("p.txt", "```\na\nb\n```\n", "Markdown code fence"),
        ("p.json", '```json\n["a"]\n```', "Markdown code fence"),
        ("p.json", '[\n "a",\n]', r"""not valid JSON near '\[ "a", \]' \(line .*trailing comma"""),
        ("p.json", '// mine\n["a"]', "not valid JSON near '// mine.*no comment"),
        ("p.json", '{"a": "one", "a": "two"}', "names 'a' twice"),
        ("p.json", '{"role": "user", "content": "Hi"}', "one chat message"),
        ("p.json", '{"text": "a", "code": "b"}', "'code' could be another prompt's id"),
        ("p.json", '{"text": {"prompt": "a"}, "code": {"prompt": "b"}}', "'code' could be"),
        ("p.json", '{"prompts": ["a"], "long": ["b", "c"]}', "'long' could be"),
        ("p.json", '{"model": "m", "input": "a"}', "no field .* 'input'"),
        ("p.json", '{"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}', "padded"),
        ("p.json", f'{{"system": "Be brief", "messages": {MESSAGES}}}', "'system', which would"),
        ("p.jsonl", '{"role": "user", "content": "Hi"}', "line 1 is one chat message"),
        ("p.jsonl", '"a"\n\n{"prompt": "b', "line 3 is not valid JSON"),
        ("p.jsonl", '{"prompt": null}', "line 1 holds None"),
        ("p.jsonl", '{"prompt": "a", "text": "b"}', "several fields"),
        ("p.jsonl", '{"question": "a"}', "'question'.* with --prompt-field"),
        ("p.csv", "The river\nCafé\n", "it has no header"),
        ("p.csv", "The river\ntext\nCafé\n", "line 2 could be the header, .* no header"),
        ("p.csv", "messages\nHi\n", "'messages' cell of line 2 is not valid JSON near 'Hi'"),
        ("p.csv", 'prompt\n"[1, 2]"\n', "line 2 looks like token ids or messages"),
        ("p.tsv", f"prompt\n{MESSAGES}\n", "line 2 looks like token ids or messages"),
        ("p.tsv", f"prompt\n{CHAT}\n", "line 2 looks like token ids or messages"),
        ("p.csv", "prompt\n", "no prompts"),
        ("p.csv", "prompt,prompt\na,b\n", "several fields"),
        ("p.csv", "prompt\nThe river, frozen\n", "line 2 has 2 cells"),
        ("p.csv", "prompt,id\nThe river\nfroze,1\n", "line 2 has 1 cells"),
        ("p.csv", "id,prompt\n1,a\n2,\n", "line 3 has no 'prompt'"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "not valid CSV"),
        ("p.jsonl", '{"prompt": "a", "suffix": "b"}', "'suffix', which would"),
        ("p.jsonl", '{"prompt": "a", "chat_template_kwargs": {"x": 1}}', "kwargs', which would"),
        ("p.json", '{"question": "Why?", "answer": "So."}', "with --prompt-field"),
        ("p.json", '{"system": "Be brief", "user": "Hi"}', "with --prompt-field"),
        ("p.json", '{"tokens": [5, 6], "attention_mask": [1, 1]}', "with --prompt-field"),
        ("p.jsonl", '{"prompt": "a", "add_special_tokens": false}', "turns off 'add_special"),
        ("p.jsonl", '{"prompt": "a", "images": ["b"]}', "'images', which would"),
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b"}\n{"prom', "looks like JSON"),
        ("p.jsonl", '{"prompt": "a", "think": false}', "turns off 'think'"),
        ("p.jsonl", '{"text": "a", "image_data": "a.png"}', "'image_data', which would"),
        ("p.jsonl", '{"prompt": "a", "truncate_prompt_tokens": 9}', "which would be left out"),
        ("p.json", '{"input": "Hi", "instructions": "Be brief"}', "with --prompt-field"),
        ("p.csv", "prompt\nHello\nOnce upon a time,\n", "line 3 ends with ','"),
        ("p.csv", "prompt,add_special_tokens\na,FALSE\n", "turns off 'add_special"),
        ("p.jsonl", '{"prompt": "a", "extra_body": {"documents": ["b"]}}', "'documents', which"),
        ("p.json5", "[\n'a',\n]", "this format is not read"),
        ("p.txt", "464, 7850, 37617\n40 423\n", "looks like token ids"),
        ("p.csv", "system,prompt\nBe brief,a\n", "'system', which would"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_by_name(name, text, words, read):
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        read(name, text)
