"""Lists the public interface. To accept a change, rewrite the stored list:

python -m tests.support.public_interface > tests/project/public_interface.txt
"""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import typer

import pytest_tenspan
import tenspan
from tenspan import testing
from tenspan.cli.app import app
from tenspan.memory.tracking import Allocation, AllocationLog
from tenspan.testing.diffing.errors import RelativeErrors

SOURCE = Path(__file__).parents[2] / "src"
MODULES = (tenspan, testing, testing.trtllm)

# Calls return these, but no module exports their names.
UNNAMED = (AllocationLog, Allocation, RelativeErrors)

# Only tenspan makes these, so their constructors are private.
RESULTS = (
    *(tenspan.Comparison, tenspan.LogitsComparison, tenspan.ShardedComparison, tenspan.DType),
    *(tenspan.Event, tenspan.MemoryStats, tenspan.Tensor, tenspan.TensorFile),
    *(testing.Diff, testing.Draft, testing.Failure, testing.Output, testing.Report),
    *(testing.TensorDiff, *UNNAMED),
)

# Each Python adds double-underscore names of its own, `__buffer__` among them.
PROTOCOL = re.compile(
    r"__(bool|int|float|complex|index|len|iter|next|reversed|contains|(get|set|del)item|call"
    r"|enter|exit|eq|hash|str|repr|format|bytes|fspath|reduce|copy|deepcopy|neg|abs|invert"
    r"|[ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor)"
    r"|(array|arrow|cuda|dlpack|jax|torch)\w*)__"
)


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "tenspan"


def exports():
    """Each public name, in full, with its object."""
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
    return dict(sorted(named.items())) | {f"<{cls.__name__}>": cls for cls in UNNAMED}


def public_bases(cls):
    public = [thing for thing in exports().values() if inspect.isclass(thing)]
    return [base for base in cls.__mro__[1:-1] if base in public or not is_ours(base)]


def members(cls):
    """What a class adds to its public bases. A field that is only annotated is None."""
    found, listed_elsewhere = {}, public_bases(cls)
    for base in reversed(cls.__mro__[:-1]):
        if not any(base in other.__mro__ for other in listed_elsewhere):
            found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return {
        name: getattr(cls, name, None)
        for name in sorted(found)
        if not name.startswith("_") or PROTOCOL.fullmatch(name)
    }


def is_method(member):
    return callable(member) and not inspect.isdatadescriptor(member)


def has_constructor(cls):
    return cls not in RESULTS and not issubclass(cls, Exception)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def signature(function):
    return str(inspect.Signature(parameters(function)))


def commands():
    """Each command's name, with its parsed form and its function."""
    parsed = typer.main.get_command(app)
    functions = {each.callback.__name__: each.callback for each in app.registered_commands}
    return {
        "tenspan": (parsed, app.registered_callback.callback),
        **{f"tenspan {n}": (parsed.commands[n], functions[n]) for n in sorted(parsed.commands)},
    }


def environment_variables():
    read = re.compile(r"""(?:environ\.get\(|environ\[|getenv\()b?["'](\w+)|["'](TENSPAN_\w+)["']""")
    sources = [path for path in SOURCE.rglob("*") if path.suffix in (".py", ".pyx", ".c", ".h")]
    return sorted({a or b for path in sources for a, b in read.findall(path.read_text("utf-8"))})


def python_lines():
    for name, thing in exports().items():
        if inspect.isclass(thing):
            yield from class_lines(name, thing)
        elif isinstance(thing, tenspan.DType):
            yield f"{name}: DType, {thing.bits} bits, ONNX code {thing.onnx}"
        else:
            yield name + (signature(thing) if callable(thing) else "")


def class_lines(name, cls):
    arguments = signature(cls) if has_constructor(cls) else ""
    yield f"class {name}{arguments}" + "".join(f", a {b.__name__}" for b in public_bases(cls)[:1])
    for member_name, member in members(cls).items():
        # Python fixes the arguments of its own protocols.
        is_pythons = member_name.startswith("__") and member_name not in ("__array__", "__dlpack__")
        arguments = signature(member) if is_method(member) and not is_pythons else ""
        yield f"    {cls.__name__}.{member_name}{arguments}"


def command_lines():
    for name, (command, function) in commands().items():
        yield name
        for each in command.params:
            default = inspect.signature(function).parameters[each.name].default
            if each.param_type_name == "argument":
                words = each.name.upper() if each.required else f"[{each.name.upper()}]"
            else:
                words = " | ".join(each.opts + each.secondary_opts)
                words += "" if each.is_flag else " VALUE" + " ..." * each.multiple
            has_default = not each.required and default is not None and default is not False
            yield f"    {name} {words}" + f" (default {default})" * has_default


def plugin_lines():
    lines = []
    parser = SimpleNamespace(
        getgroup=lambda name: parser,
        addoption=lambda *flags, action="store", **rest: lines.append(
            f"{' '.join(flags)} {action}"
        ),
        addini=lambda name, *rest, **more: lines.append(f"ini {name}"),
    )
    pytest_tenspan.pytest_addoption(parser)
    request = SimpleNamespace(
        path=Path("test.py"), node=SimpleNamespace(name="test"), config=SimpleNamespace(stash={})
    )
    for name, fixture in vars(pytest_tenspan).items():
        if hasattr(fixture, "__wrapped__") and fixture.__module__ == pytest_tenspan.__name__:
            lines.append(f"fixture {name}{signature(next(fixture.__wrapped__(request)))}")
    return lines


def listing():
    sections = {
        "Python. A class in <> has no public name; one without () has no public constructor.": (
            python_lines()
        ),
        "Commands": command_lines(),
        "pytest": plugin_lines(),
        "Environment variables": environment_variables(),
    }
    heading = "# The public interface, as public_interface.py lists it. All else is private."
    parts = ["\n".join([f"# {title}", *lines]) for title, lines in sections.items()]
    return "\n\n".join([heading, *parts])


if __name__ == "__main__":
    print(listing())
