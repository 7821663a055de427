"""`python -m fuzz.engine TARGET FOLDER ARGUMENT...` gives the arguments to libFuzzer.

With a finding's file as the one argument, it runs that input again.
"""

import gc
import importlib
import random
import re
import sys
import types
import warnings
from pathlib import Path

import atheris

# A number, a string, a word or a flat list, in JSON or in Python.
_VALUE = re.compile(rb"""-?\d+|"[^"]*"|'[^']*'|[Tt]rue|[Ff]alse|null|\[[^][]*\]|\([^()]*\)""")
_ODD_VALUES = [
    *b"""0 1 2 -1 0.5 1e999 NaN null true True None "" "\\ud800" "\\u001b" "\\q" [] [[]] [0] [null]
    {} {"a":1} () (0,) (0,0) (1,0) [0,0] '<u8' '>f8' '<c8' '|b1' 'V2' 'x' 'O'
    '()>i2' 1+1j""".split(),
    *[b"%d" % n for n in (2**31, 2**40, 2**63, 2**64, 10**400)],
    *[shape % 2**40 for shape in (b"(%d,0)", b"(0,%d)", b"[%d,0]")],
    b"[" * 600 + b"]" * 600,
]


def mutate(data: bytes, max_bytes: int, seed: int) -> bytes:
    """Changing bytes seldom leaves text that parses, so half the time a whole value changes."""
    chance = random.Random(seed)
    values = list(_VALUE.finditer(data))
    if not values or chance.random() < 0.5:
        return atheris.Mutate(data, max_bytes)
    old = chance.choice(values)
    new = chance.choice([chance.choice(_ODD_VALUES), chance.choice(values)[0]])
    return (data[: old.start()] + new + data[old.end() :])[:max_bytes]


def instrument_tenspan() -> None:
    """Function by function, since atheris's import hook misses an editable install."""
    for thing in gc.get_objects():
        is_function = type(thing) is types.FunctionType
        if is_function and thing.__globals__.get("__name__", "").startswith("tenspan."):
            atheris.instrument_func(thing)


def main() -> None:
    program, name, folder, *arguments = sys.argv
    target = importlib.import_module(f"fuzz.{name}")
    for seed in target.seeds():  # tenspan imports a parser on its first use
        target.check(seed, Path(folder))
    instrument_tenspan()
    warnings.simplefilter("error")
    atheris.Setup(
        [program, *arguments], lambda data: target.check(data, Path(folder)), custom_mutator=mutate
    )
    atheris.Fuzz()


main()
