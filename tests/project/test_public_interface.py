"""No public name, argument or flag changes by accident, and each is documented."""

import difflib
import inspect
import re
import sys

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tests.support import public_interface as interface
from tests.support.common import ROOT
from tests.support.stand_ins import toy_engine

EXPORTS = interface.exports()
CLASSES = [thing for thing in EXPORTS.values() if inspect.isclass(thing)]


def test_the_interface_is_the_stored_one():
    stored = (ROOT / "tests/project/public_interface.txt").read_text("utf-8").splitlines()
    changes = list(difflib.unified_diff(stored, interface.listing().splitlines(), n=0, lineterm=""))
    assert not changes, "\n".join([interface.__doc__, *changes])


@pytest.mark.parametrize("module", interface.MODULES, ids=lambda module: module.__name__)
def test_a_module_shows_only_its_public_names(module):
    assert [name for name in dir(module) if name[0] != "_"] == sorted(module.__all__)


def examples(folder):
    """What the public calls give. A `Stream` needs a GPU, and has no `__dict__` to hide a name."""
    with ts.track_allocations() as log:
        t = ts.full((2, 3), 1)
    ts.save(folder / "t.npz", {"t": t})
    golden = tt.Run([[1], [2]], max_new_tokens=3)
    for request in golden.prompts:
        golden.add(request, [0, 1, 2], logits=np.eye(3))
    with ts.Timer() as timer, ts.load(folder / "t.npz") as file:
        yield from (t, log, timer, file, tt.diff(file, file))
    yield from (ts.compare(t, t), ts.compare_logits(t, t), ts.Pool("cpu"), ts.memory_stats("cpu"))
    yield from (ts.copy_blocks(t, t, [0], [1]), golden, golden[0], tt.make_drafts(golden, 1))
    yield from (tt.verify(golden, golden.blank()), tt.Trace())
    yield tt.audit(lambda requests: toy_engine(requests)[::-1], quick=True)
    yield from (tt.trtllm.Spec(), tt.trtllm.Resources(folder))


def test_objects_have_no_public_attribute_that_the_list_lacks(tmp_path):
    pending, seen = list(examples(tmp_path)), set()
    while pending:
        thing = pending.pop()
        cls = type(thing)
        if cls in (list, tuple, dict):
            pending += thing.values() if cls is dict else thing
        elif interface.is_ours(cls) and cls not in seen:
            seen.add(cls)
            assert cls in CLASSES, f"a public call gives a {cls.__name__}, which is not listed"
            names = {name for name in dir(thing) if name[0] != "_"}
            listed = set(interface.members(cls)).union(*map(dir, interface.public_bases(cls)))
            assert names <= listed, f"annotate these in {cls.__name__}, or make them private"
            pending += [getattr(thing, name) for name in names]
    unseen = {cls for cls in CLASSES if cls not in seen and not issubclass(cls, Exception)}
    assert unseen == {ts.Stream, ts.TorchView, ts.ShardedComparison}
    assert all(cls.__dictoffset__ == 0 for cls in unseen)


def own_docstring(thing):
    text = getattr(thing, "__doc__", None) or ""
    is_made_up = re.match(r"Alias for field|\w+\(.*\)$", text)  # by NamedTuple or dataclass
    return "" if is_made_up or text == type(thing).__doc__ else text


def is_named(name, text):
    return any(re.search(rf"\b{name}\b", code) for code in re.findall(r"`([^`]+)`", text))


def unexplained(function, text, owner):
    """Its optional arguments that `text` neither names nor sends the reader elsewhere for."""
    for other in re.findall(r"(?:those\s+of|as\s+for)\s+`(\w+)`", text):
        text += getattr(owner, other).__doc__
    optional = [each.name for each in interface.parameters(function) if each.default != each.empty]
    return [name for name in optional if name != "stream" and not is_named(name, text)]


@pytest.mark.parametrize("name", [n for n in EXPORTS if not isinstance(EXPORTS[n], ts.DType)])
def test_the_docstrings_explain_each_name_and_option(name):
    thing = EXPORTS[name]
    text = own_docstring(thing)
    assert text
    if not inspect.isclass(thing):
        module = sys.modules[name.rpartition(".")[0]]
        assert not (callable(thing) and unexplained(thing, text, module))
        return
    lacking = unexplained(thing, text, thing) if interface.has_constructor(thing) else []
    for member_name, member in interface.members(thing).items():
        own = own_docstring(member)
        if member_name.startswith("_"):
            continue
        if interface.is_method(member):
            lacking += unexplained(member, own, thing) if own else [member_name]
        elif not own and not is_named(member_name, text):  # a field is told of by its class
            lacking.append(member_name)
    assert not lacking


def test_each_command_and_option_has_help():
    for name, (command, _) in interface.commands().items():
        assert command.help, name
        assert not [each.name for each in command.params if not each.help], name
