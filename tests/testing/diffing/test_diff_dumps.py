"""Which tensors diff pairs, in which order, from which sources."""

import json
import shutil
import weakref
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tenspan as ts
from tenspan.testing import diff

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def dump(*names, bad=()):
    return {name: 2 * X if name in bad else X for name in names}


def verdicts(found):
    return [(tensor.name, tensor.ok) for tensor in found.tensors]


def test_the_order_is_the_expected_dumps_and_the_first_failure_is_marked():
    found = diff(dump("z", "m", "a"), dump("a", "m", "z", bad=["a", "m"]))
    assert verdicts(found) == [("z", True), ("m", False), ("a", False)]
    assert (found.ok, bool(found), found.first_bad) == (False, False, "m")
    assert found.tensor("m").hint == "scaled by 2"
    with pytest.raises(AssertionError, match="first bad tensor is m"):
        found.check()


def test_axes_of_length_one_are_ignored_but_nothing_is_broadcast():
    assert diff(X[None, :, None], X[..., None])
    assert diff(np.float32(2), np.float32([[2]]))
    assert "shape (3, 1), expected (3, 4)" in str(diff(np.ones((3, 4)), np.ones((3, 1))))
    assert not diff(X, X.reshape(4, 3))


def test_unmatched_names_fail_on_either_side_and_come_last():
    found = diff(dump("gone", "a"), dump("extra", "a"))
    assert verdicts(found) == [("a", True), ("gone", False), ("extra", False)]
    assert found.first_bad == "gone"
    assert diff(dump("gone", "a"), dump("a", bad="a")).first_bad == "a"


def test_a_diff_of_nothing_fails():
    empty = {"cache": np.zeros((0, 4))}
    for found in [diff({}, {}), diff(empty, empty), diff(dump("a"), dump("a"), only="b")]:
        assert (found.ok, found.first_bad) == (False, None)
        assert str(found).startswith("FAIL: nothing was compared")
        assert "nothing was compared" in found.to_html()
    assert diff(empty | dump("a"), empty | dump("a"))
    assert not diff(empty | dump("a"), {"cache": np.zeros((0, 5))} | dump("a"))


@pytest.mark.parametrize(
    "rules",
    [
        ["l_out-{n}=h.{n}", "out=ln_f"],
        ["h.{n} = l_out-{n}", "ln_f=out"],
        {"l_out-{layer}": "h.{layer}", "out": "ln_f"},
    ],
)
def test_a_map_joins_names_and_their_repeats_in_either_direction(rules):
    expected = dump("h.0", "h.11", "ln_f", "h.0#2", "ln_f#2", "same")
    actual = dump("l_out-0", "l_out-11", "out", "l_out-0#2", "out#2", "same", bad=["l_out-11"])
    found = diff(expected, actual, map=rules, baseline=expected)
    assert verdicts(found) == [(name, name != "h.11") for name in expected]
    assert found.tensor("h.11").actual_name == "l_out-11"


def test_a_rule_is_text_and_not_a_regular_expression():
    assert diff(dump(r"b\1"), dump("a.(1)"), map=r"a.({n})=b\{n}")
    assert not diff(dump("b1"), dump("ax1"), map="a.{n}=b{n}")


def test_rules_may_swap_two_names():
    assert diff(dump("a", "b", bad="a"), dump("a", "b", bad="b"), map=["a=b", "b=a"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"map": "a"}, "one '='"),
        ({"map": "a=b=c"}, "one '='"),
        ({"map": "a{n}=b"}, "same placeholders"),
        ({"map": "b=a"}, "joins both 'a' and 'b'"),
        ({"precision": "int8"}, "float type"),
        ({"slack": 0}, "above 0"),
        ({"slack": float("nan")}, "above 0"),
        ({"atol": -1}, "0 or more"),
        ({"atol": 1, "precision": "float16"}, "drop one"),
        ({"rtol": 1, "baseline": {}}, "drop one"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        diff(dump("a"), dump("a", "b"), **options)


@pytest.mark.parametrize("glob", ["h.?", "l_out-*"])
def test_only_takes_either_name_and_still_misses_a_lost_layer(glob):
    expected = dump("wte", "h.0.attn", "h.0", "h.0#2", "h.1")
    actual = dump("embd", "l_out-0", "l_out-0#2")
    found = diff(expected, actual, map="l_out-{n}=h.{n}", only=glob)
    assert verdicts(found) == [("h.0", True), ("h.0#2", True), ("h.1", False)]


def test_each_glob_must_match_something():
    found = diff(dump("a", "b"), dump("a", "b", bad="b"), only=["a", "B"])
    assert verdicts(found) == [("a", True), ("B", False)]
    assert "--only" in found.tensor("B").problem
    assert "missing from both" in found.to_html()
    assert diff(dump("a", "b"), dump("a", "c"), only=["a", "b", "c"], map="b=c")
    assert diff(X, dump("a", "b"), only=["a", "a*"])


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
@pytest.mark.parametrize("names", [("x", "x#2", "x#3"), ("attn", "attn.out"), ("l", "l-0", "l-1")])
def test_a_saved_order_is_kept_though_it_is_alphabetical(tmp_path, suffix, names):
    ts.save(expected := tmp_path / f"e{suffix}", dump(*names))
    ts.save(actual := tmp_path / f"a{suffix}", dump(*reversed(names), bad=names))
    copy = shutil.copy(expected, tmp_path / f"copy{suffix}")
    for found in (diff(expected, copy), diff(expected, actual)):
        assert (tuple(tensor.name for tensor in found.tensors), found.notes) == (names, ())


def test_a_sorted_file_is_doubted_even_if_its_order_looks_possible(tmp_path):
    names = ("embed", "layer.0", "layer.1", "final")
    safetensors.numpy.save_file(dump(*names), path := tmp_path / "e.safetensors")
    assert diff(path, dump(*names, bad=names[2:])).first_bad == "layer.1"
    assert "guess" in diff(path, path).notes[0]


def test_a_guessed_order_has_repeats_last_and_outlives_a_conversion(tmp_path):
    names = [f"h.{n}{use}" for use in ("", "#2", "#10") for n in (2, 10)]
    safetensors.numpy.save_file(dump(*names), path := tmp_path / "e.safetensors")
    ts.save(converted := tmp_path / "e.npz", ts.load(path))
    assert [tensor.name for tensor in diff(converted, path).tensors] == names


def test_a_path_may_be_bytes(tmp_path):
    np.save(path := tmp_path / "a.npy", X)
    assert diff(bytes(path), X)


def test_files_that_safetensors_sorted_are_put_back_in_order(tmp_path):
    layers = [name for n in range(12) for name in (f"h.{n}.mlp", f"h.{n}")]
    expected, actual, ordered = (tmp_path / f"{name}.safetensors" for name in "eao")
    faulty = dump("wte", *layers, bad=layers[4:]) | {"ids": np.arange(3)}
    safetensors.numpy.save_file(dump("wte", *layers) | {"ids": np.arange(3)}, expected)
    safetensors.numpy.save_file(faulty, actual)
    ts.save(ordered, faulty)
    assert [tensor.name for tensor in diff(expected, ordered).tensors] == list(faulty)
    guessed = diff(expected, actual)
    assert guessed.first_bad == "h.2.mlp"
    assert "guess" in guessed.notes[0]


def test_every_format_that_load_opens(tmp_path):
    np.save(tmp_path / "reference.npy", np.asfortranarray(X.astype(">f4")))
    np.save(tmp_path / "untyped.npy", X.astype(ml_dtypes.bfloat16))
    X.astype(ml_dtypes.bfloat16).tofile(tmp_path / "raw.bin")
    np.savez_compressed(tmp_path / "one.npz", h=X)
    (folder := tmp_path / "checkpoint").mkdir()
    shards = {"a": "one.safetensors", "h": "two.safetensors"}
    for name, shard in shards.items():
        safetensors.numpy.save_file(dump(name, bad="a"), folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    for name, options in [
        ("untyped.npy", {"dtype": "bfloat16"}),
        ("raw.bin", {"dtype": "bfloat16", "shape": (-1, 4)}),
        ("one.npz", {}),
        ("checkpoint", {"only": "h"}),
    ]:
        assert diff(tmp_path / "reference.npy", str(tmp_path / name), **options)
        assert not diff(2 * X, tmp_path / name, **options)
    assert not diff(tmp_path / "reference.npy", folder)
    with pytest.raises(ts.FormatError, match=r"untyped\.npy"):
        diff(X, tmp_path / "untyped.npy")


def test_at_most_one_pair_is_held_and_unselected_tensors_are_not_read():
    alive, most, read = weakref.WeakValueDictionary(), [], []

    class Lazy(Mapping):
        def __getitem__(self, name):
            alive[len(read)] = array = X.copy()
            read.append(name)
            most.append(len(alive))
            return array

        def __iter__(self):
            return iter("abcd")

        def __len__(self):
            return 4

    steps = []
    assert diff(Lazy(), Lazy(), baseline=Lazy(), only="[abc]", progress=lambda *s: steps.append(s))
    assert (max(most), read) == (2, list("aaabbbccc"))
    assert steps == [(0, 3, "a"), (1, 3, "b"), (2, 3, "c")]


def test_only_skips_a_member_that_cannot_be_read(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, notes=np.array([{}]))
    assert diff(path, path, only="x")
    with pytest.raises(ts.FormatError, match="notes"):
        diff(path, path)


def test_a_baseline_that_is_the_actual_dump_is_pointed_out():
    actual = X + 0.1
    assert "not being judged" in diff(X, actual, baseline=actual).notes[0]
    assert diff(X, actual, baseline=X + 0.2).notes == ()


def test_a_dump_that_is_compared_with_itself_is_pointed_out(tmp_path):
    ts.save(path := tmp_path / "model.safetensors", tensors := dump("a", "b"))
    (link := tmp_path / "link.safetensors").symlink_to(path)
    for pair in [(path, path), (link, str(path)), (tensors, tensors)]:
        assert (found := diff(*pair)).ok
        assert "compared with itself" in str(found)
    assert "compared with itself" in str(diff(tmp_path, path))
    assert "not being judged" in str(diff(tensors, path, baseline=link))
    assert diff(path, tensors).notes == diff(path, path, map=["a=b", "b=a"]).notes == ()


@pytest.mark.parametrize("home", [1, 2])
@pytest.mark.parametrize("opened", [str, ts.load])
def test_tensors_that_an_index_omits_are_compared(tmp_path, home, opened):
    def checkpoint(name, bad):
        (folder := tmp_path / name).mkdir()
        shards = {1: dump("w"), 2: {}}
        shards[home] |= dump("lm_head", bad=bad)
        for number, tensors in shards.items():
            safetensors.numpy.save_file(tensors, folder / f"model-{number}-of-2.safetensors")
        ts.save(folder / "model-1-of-3.safetensors", dump("stale"))
        index = {"weight_map": {"w": "model-1-of-2.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return opened(folder)

    expected = checkpoint("expected", ())
    assert verdicts(diff(expected, checkpoint("bad", ["lm_head"]))) == [
        ("w", True),
        ("lm_head", False),
    ]
    assert diff(dump("w", "lm_head"), expected)
    assert diff(dump("w"), expected).first_bad == "lm_head"


def test_the_models_output_is_skipped_aloud_where_a_dump_has_none():
    new, faulty = (dump("h", "<output>", "<output>#2", bad=bad) for bad in ([], ["<output>"]))
    for found in (
        diff(new, dump("h")),
        diff(dump("h"), new),
        diff(new, faulty, baseline=dump("h")),
    ):
        assert verdicts(found) == [("h", True)]
        assert "has no <output>" in found.notes[0]
    assert diff(new, faulty).first_bad == "<output>"
    assert diff(new, dump("h", "<output>")).first_bad == "<output>#2"
    assert diff(new, dump("h"), only=["h", "<output>"]).first_bad == "<output>"
    assert diff(new, dump("h", "out", bad=["out"]), map="out=<output>").first_bad == "<output>"
    assert diff(X, dump("h", "<output>"))


def test_tensors_of_many_sizes_do_not_pile_up_in_the_cache(tmp_path):
    values = np.zeros(6 << 20, np.uint8)
    ts.save(path := tmp_path / "a.npz", {f"h.{n}": values[: n << 18] for n in range(1, 25)})
    ts.trim("cpu")
    before, reserved = ts.memory_stats("cpu").reserved, []
    assert diff(path, path, progress=lambda *_: reserved.append(ts.memory_stats("cpu").reserved))
    assert max(reserved) - before < 48 << 20


@pytest.mark.parametrize(
    "order", [list, reversed, lambda names: sorted(names, key=lambda name: name[::-1])]
)
def test_small_tensors_are_read_in_any_order(tmp_path, order):
    random = np.random.default_rng(0)
    stored = {
        f"t{n}": random.integers(99, size=random.integers(60)).astype(random.choice(["i1", "f8"]))
        for n in range(200)
    }
    ts.save(tmp_path / "a.safetensors", stored)
    expected = {name: stored[name] for name in order(list(stored))}
    found = diff(expected, tmp_path / "a.safetensors", atol=0)
    assert found.ok
    assert sum(tensor.count for tensor in found.tensors) == sum(x.size for x in stored.values())


def test_plain_rules_and_those_with_placeholders_apply_in_their_order():
    expected, actual = dump("a", "b", "a#2", "b#2"), dump("x1", "x1#2")
    for rules, joined in [(["x1=a", "x{n}=y{n}", "x1=b"], "a"), (["x1=b", "x1=a"], "b")]:
        found = diff(expected, actual, map=rules, only=["x1"])
        paired = [tensor.name for tensor in found.tensors if tensor.actual_name]
        assert paired == [joined, f"{joined}#2"]
    expected = dump("a", "y1")
    for rules, joined in [(["x{n}=y{n}", "x1=a"], "y1"), (["x1=a", "x{n}=y{n}"], "a")]:
        assert diff(expected, dump("x1"), map=rules).tensor(joined).actual_name == "x1"
