"""Rotary scaling lengthens the context, and can make logits depend on the sequence's length."""

import copy

import numpy as np
import pytest

from tenspan import testing as tt
from tenspan.testing.reference.positions import lengths_of
from tests.support.common import needs
from tests.support.models import assert_greedy, decoder, next_logits
from tests.support.runs import assert_same, edited, parts

pytestmark = pytest.mark.heavy


def scaled(kind, **more):
    scaling = {"rope_type": kind, "factor": 4.0, **more}
    return decoder(max_position_embeddings=8, rope_scaling=scaling)


def longrope():
    scaling = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
    return decoder("Phi3", rope_scaling=scaling, **lengths)


@pytest.mark.parametrize("length", [3, 6, 8, 9])
def test_each_step_across_longropes_switch_is_the_models_own(length):
    model, prompt = longrope(), list(range(3, 3 + length))
    golden = tt.record(model, [prompt], max_new_tokens=6)
    context = [next_logits(model, prompt, [])]
    for run in (golden, tt.score(model, edited(golden, keep=()))):
        assert len(run[0].tokens) == 6
        assert_greedy(run[0], model, prompt)
        np.testing.assert_allclose(parts(run[0])["context_logits"][-1:], context, atol=1e-4)


def test_a_search_across_longropes_switch():
    model, prompt = longrope(), [3, 4, 5, 6, 7, 8]
    golden = tt.record(model, [prompt], max_new_tokens=6, beam_width=3)
    search = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    ids = needs("torch").tensor([prompt])
    expected = model.generate(ids, max_new_tokens=6, use_cache=False, **search)
    assert [golden[key].tokens for key in golden] == expected[:, 6:].tolist()


@pytest.mark.parametrize(
    ("kind", "more"),
    [("linear", {}), ("dynamic", {}), ("yarn", {"original_max_position_embeddings": 8})],
)
@pytest.mark.parametrize("length", [6, 27])
def test_scaling_reaches_its_longer_context_and_no_further(kind, more, length):
    model, prompt, torch = scaled(kind, **more), list(range(3, 3 + length)), needs("torch")
    own = copy.deepcopy(model).generate(
        torch.tensor([prompt]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    golden = tt.record(model, [prompt], max_new_tokens=6)
    assert golden[0].tokens == own.sequences[0, length:].tolist()
    for run in (golden, tt.score(model, golden)):
        found = parts(run[0])
        np.testing.assert_allclose(found["logits"], torch.cat(own.logits), atol=1e-4)
        np.testing.assert_allclose(found["context_logits"][-1], found["logits"][0], atol=1e-4)
    with pytest.raises(ValueError, match="33 positions, and the model has 32"):
        tt.record(model, [prompt], max_new_tokens=34 - length)


def test_dynamic_scaling_carries_nothing_between_requests_or_to_the_caller():
    model, long, short = scaled("dynamic"), list(range(3, 30)), list(range(3, 15))
    fresh_logits = next_logits(copy.deepcopy(model), short, [])
    alone = tt.record(model, [short], max_new_tokens=3)
    after_long = tt.record(model, [long, short], max_new_tokens=3)
    np.testing.assert_equal(parts(after_long[1]), parts(alone[0]))
    np.testing.assert_array_equal(next_logits(model, short, []), fresh_logits)

    next_logits(model, long, [])
    stretched_logits = next_logits(model, short, [])
    assert not np.allclose(stretched_logits, fresh_logits, atol=1e-3)
    assert_same(tt.record(model, [short], max_new_tokens=3), alone)
    np.testing.assert_array_equal(next_logits(model, short, []), stretched_logits)


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("T5Gemma", {}, 4096),
        ("Gemma3", {}, 4096),
        ("GPTNeo", {}, 256),
        ("GPTNeo", {"attention_types": [[["global"], 24]]}, np.inf),
        ("LED", {"attention_window": [256, 512]}, 256),
        ("Llama4", {"text_config": {"attention_chunk_size": 1024}}, 1024),
        ("Phi3", {"sliding_window": 262144}, np.inf),
    ],
)
def test_a_window_is_found_wherever_a_config_states_it(family, changes, window):
    config = getattr(needs("transformers"), f"{family}Config")(**changes)
    assert lengths_of(config).sliding_window == window
