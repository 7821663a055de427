"""Building a run from an engine's responses."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tenspan as ts
from tenspan import testing as tt
from tests.support.common import needs, run_python
from tests.support.runs import assert_same, kinds, parts, places, sample, toy_run


def test_prompts_become_lists_of_ints_by_request():
    assert tt.Run([(1, 2), np.array([3])]).prompts == {0: [1, 2], 1: [3]}
    prompts = tt.Run({"a": ts.asarray([4, 5]), np.int64(7): [np.int32(6)]}).prompts
    assert repr(prompts) == "{'a': [4, 5], 7: [6]}"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"prompts": ["hello"]}, TypeError, "tokenizer"),
        ({"prompts": "hello"}, TypeError, "one string"),
        ({"prompts": [1, 2]}, TypeError, "list of prompts"),
        ({"prompts": np.array([1, 2])}, TypeError, "list of prompts"),
        ({"prompts": [[1], None]}, TypeError, "prompt of request 1 must be"),
        ({"prompts": [[1.5]]}, TypeError, "integer token ids"),
        ({"prompts": {(1, 2): [1]}}, TypeError, "request id"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"top_p": 1.5}, ValueError, "from 0 to 1"),
        ({"top_k": 0.5}, TypeError, "top_k"),
        ({"top_k": -1}, ValueError, "0 for no cut"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"end_id": [1, "2"]}, TypeError, "end_id"),
        ({"ignore_eos": "no"}, TypeError, "ignore_eos"),
        ({"length_penalty": float("inf")}, ValueError, "length_penalty"),
    ],
)
def test_bad_settings_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        tt.Run(**arguments)


@pytest.mark.parametrize("name", ["tokens", "log_probs", "cum_log_prob", "logits"])
@pytest.mark.parametrize(("value", "error"), [([{}], TypeError), ([[1], [1, 2]], ValueError)])
def test_a_bad_part_of_a_response_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} must be"):
        tt.Run([[1]]).add(0, **{"tokens": [1], name: value})


def test_a_sum_for_every_beam_is_refused():
    with pytest.raises(ValueError, match="one beam's sum"):
        tt.Run([[1]]).add(0, [1], cum_log_prob=[-1.0, -2.0])


def test_blank_keeps_the_settings_and_nothing_else():
    golden = toy_run(top_k=5)
    golden.beam_width, golden.meta = 3, {"scored": True}
    run = golden.blank(temperature=0.5)
    assert (run.max_new_tokens, run.top_k, run.temperature, run.beam_width) == (8, 5, 0.5, 3)
    assert (list(run), run.meta, run.scored) == ([], {}, False)
    run.prompts[0].append(1)
    assert golden.prompts[0] == [3]
    with pytest.raises(TypeError, match="no setting 'temprature'"):
        golden.blank(temprature=1)


@given(st.lists(st.integers(0, 8), max_size=6), st.booleans(), st.booleans())
def test_any_way_of_streaming_gives_the_same_run(cuts, cumulative, echoes):
    golden = toy_run()
    run = golden.blank()
    ends = [*sorted(cuts), 8]
    for start, stop in zip([0, *ends], ends, strict=False):
        for request, prompt in golden.prompts.items():
            whole, new = parts(golden[request]), slice(0 if cumulative else start, stop)
            run.add(
                request,
                prompt * echoes + whole["tokens"][new],
                log_probs=whole["log_probs"][new],
                cum_log_prob=whole["cum_log_prob"] if stop == 8 else 0.0,
                logits=whole["logits"][new],
                context_logits=None if request in run else whole["context_logits"],
                includes_prompt=echoes,
                cumulative=cumulative,
            )
    assert_same(run, golden)
    assert tt.verify(golden, run)


def test_add_copies_and_leaves_logits_on_their_device(device):
    run, tokens = tt.Run([[1]]), [7]
    buffer = ts.empty((1, 4), ts.bfloat16, device=device)
    views = []
    for step in range(9):
        run.add(0, tokens, logits=buffer.fill(step), log_probs=buffer[0, 0])
        views.append(run[0].logits)
    tokens[0] = 0
    assert run[0].tokens == [7] * 9
    assert (run[0].logits.dtype, run[0].logits.device) == (ts.bfloat16, buffer.device)
    assert run[0].log_probs.tolist() == list(range(9))
    assert [view[:, 0].tolist() for view in views] == [list(range(n + 1)) for n in range(9)]


def test_the_rows_move_only_a_logarithmic_number_of_times():
    run, moves, last = tt.Run([[1]]), 0, None
    for _ in range(1024):
        run.add(0, 1, logits=np.zeros(4))
        logits = run[0].logits
        moves, last = moves + (last is not None and logits.ptr != last.ptr), logits
    assert moves == 10


def test_torch_responses_with_batch_axes():
    torch = needs("torch")
    run = tt.Run([[1]])
    logits = torch.ones(1, 2, 5, requires_grad=True) * 2
    run.add(0, torch.tensor([[3, 4]]), logits=logits, cum_log_prob=torch.tensor([-1.5]))
    run.add(0, torch.tensor(5), logits=logits[:, :1])
    assert (run[0].tokens, run[0].cum_log_prob) == ([3, 4, 5], -1.5)
    assert run[0].logits.tolist() == [[2] * 5] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_field_may_be_a_list_of_torch_tensors(dtype):
    torch = needs("torch")
    rows = torch.tensor([[-0.5, -2], [-0.25, -3]], dtype=getattr(torch, dtype))
    run = tt.Run([[1]])
    run.add(0, list(torch.tensor([0, 0])), log_probs=list(rows[:, 0]), logits=list(rows))
    assert (run[0].log_probs.tolist(), run[0].logits.tolist()) == ([-0.5, -0.25], rows.tolist())


def test_a_change_of_dtype_loses_no_digits():
    run = tt.Run([[1]])
    run.add(0, 1, logits=np.ones(2, ml_dtypes.bfloat16))
    run.add(0, 1, logits=np.full(2, 1.001, np.float32))
    assert run[0].logits[:, 0].tolist() == [1, np.float32(1.001)]


def test_a_refused_response_changes_nothing():
    run, before = toy_run(), toy_run()
    for request in (0, "new"):
        with pytest.raises(TypeError, match="real numbers"):
            run.add(request, [1], log_probs=[0.0], logits=np.zeros((1, 50), complex))
    with pytest.raises(ValueError, match="beam"):
        run.add(0, [1], beam=-1)
    assert_same(run, before)


def test_a_change_of_width_is_kept_for_verify():
    golden = toy_run([[3]], steps=2)
    run = golden.blank()
    run.add(0, golden[0].tokens[0], logits=golden[0].logits[0])
    run.add(0, golden[0].tokens[1], logits=np.zeros(64))
    report = tt.verify(golden, run)
    assert kinds(report) == {"shape"}
    assert (report.failures[0].expected, report.failures[0].actual) == (50, 64)


def test_a_rewritten_token_fails_though_the_end_is_right():
    golden = toy_run([[3]])
    run, tokens = golden.blank(), golden[0].tokens
    for sent in (tokens[:2], [tokens[0], 0, 0], tokens):
        run.add(0, sent, cumulative=True)
    assert places(tt.verify(golden, run)) == [("stream", 0, 0, 1)]


def test_outputs_by_request_and_beam():
    run = tt.Run({"a": [1]})
    run.add("a", [2])
    run.add("a", [3], beam=2)
    assert (run["a"].tokens, run["a", 2].tokens, run.beam_width) == ([2], [3], 3)
    assert (run["a"].logits, run["a"].cum_log_prob, ("a", 1) in run) == (None, None, False)
    with pytest.raises(KeyError, match="request 'a', beam 1"):
        run["a", 1]


def test_verifying_imports_no_framework():
    code = """
        import sys
        from tenspan import testing as tt
        run = tt.Run([[1]]); run.add(0, [2], logits=[[0.0, 0.0, 1.0]])
        print(tt.verify(run, run).ok, {"torch", "jinja2", "pytest"} & set(sys.modules))
    """
    assert run_python(code) == "True set()"


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        (None, ()),
        ([], ()),
        (0, (0,)),
        ([9, 7, 9], (9, 7)),
        ({9, 7}, (7, 9)),
        (range(5, 7), (5, 6)),
        (np.arange(2), (0, 1)),
    ],
)
def test_end_id_takes_one_id_or_several(given, ids):
    changed = tt.Run([[1]], end_id=[3, 4])
    changed.end_id = given
    for run in (tt.Run([[1]], end_id=given), changed, changed.blank()):
        assert (run.end_ids, run.end_id) == (ids, ids[0] if ids else None)


def test_how_outputs_end_survives_blank_and_save(tmp_path):
    golden = tt.Run([[1]], end_id=[7, 9], ignore_eos=np.True_, length_penalty=-0.5)
    golden.save(tmp_path)
    run = tt.Run.load(tmp_path).blank()
    assert (run.end_ids, run.ignore_eos, run.length_penalty) == ((7, 9), True, -0.5)
    assert (sample("fp32").blank().ignore_eos, sample("t5_fp32").ignore_eos) == (True, False)


@pytest.mark.filterwarnings("error")
def test_a_setting_may_be_a_finite_float32():
    assert tt.Run([[1]], length_penalty=np.float32(0.5)).length_penalty == 0.5
    with pytest.raises(ValueError, match="length_penalty"):
        tt.Run([[1]], length_penalty=np.float32("inf"))


@pytest.mark.parametrize("field", ["log_probs", "top_log_probs"])
def test_a_chunk_without_tokens_adds_no_field(field):
    values = {"log_probs": [-0.5], "top_log_probs": [{7: -0.5}]}
    run = tt.Run([[1]])
    run.add(0, [], log_probs=[], top_log_probs=[])
    run.add(0, [7], **{field: values[field]})
    run.add(0, [], log_probs=[], top_log_probs=[])
    assert run[0].fields == (field,)
    tt.verify(run, run).check()


def test_a_request_id_of_another_type_is_named():
    (golden := tt.Run([[1]])).add(0, [7])
    (run := tt.Run({"0": [1]})).add("0", [7])
    assert "no such request, but has 0, an id of another type" in str(tt.verify(golden, run))
