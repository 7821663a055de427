"""Which tensor of one dump goes with which of another."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from tenspan.io.names import by_value as by_value
from tenspan.io.names import numbered as numbered

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_WILDCARD = re.compile(r"[*?[]")
_REPEAT = re.compile(r"#\d+\Z")
_PART = re.compile(r":[^#]*")
_EXPERTS = re.compile(r"expert|moe|router", re.IGNORECASE)
_INDEXER = re.compile(r"indexer|compressor", re.IGNORECASE)
_LOGITS = re.compile(r"logit|lm_head|prob(?!e)|\Ascores|<output>|result_output", re.IGNORECASE)
_PROBABILITIES = re.compile(r"prob(?!e)", re.IGNORECASE)
_TOKENS = re.compile(r"token|sequence|(\b|_)ids?(\b|_)", re.IGNORECASE)
_LAYOUT = re.compile(r"label|position|type|mask", re.IGNORECASE)
_INSIDE_EXPERTS = re.compile(r"(\A|\.)experts\.")

MODEL_OUTPUT = "<output>"  # `Trace.watch` gives this name to the model's own output.


def is_model_output(name: str) -> bool:
    return name.startswith(MODEL_OUTPUT)


def first_output(name: str) -> str:
    """For one of a module's several outputs, such as `attn:1#2`, the first one's name: `attn#2`."""
    return _PART.sub("", name)


def first_use(name: str) -> str:
    return _REPEAT.sub("", name)


def earlier_uses(name: str) -> int:
    return int(repeat[0][1:]) - 1 if (repeat := _REPEAT.search(name)) else 0


def names_experts(name: str) -> bool:
    return bool(_EXPERTS.search(name))


def names_indexer(name: str) -> bool:
    """In sparse attention, such a module chooses the keys for each query by their scores."""
    return bool(_INDEXER.search(name))


def names_logits(name: str) -> bool:
    return bool(_LOGITS.search(name))


def names_probabilities(name: str) -> bool:
    return bool(_PROBABILITIES.search(name))


def names_tokens(name: str) -> bool:
    return bool(_TOKENS.search(name))


def names_layout(name: str) -> bool:
    """Of integers, whether they describe the input, and cannot be tokens that the model chose."""
    return bool(_LAYOUT.search(name))


def is_inside_experts(name: str) -> bool:
    """Such a tensor has a row for each choice of an expert, so a near tie moves all its rows."""
    return bool(_INSIDE_EXPERTS.search(name))


def likely_order(names: Iterable[str]) -> list[str]:
    """First uses before repeats, numbers by their value, and a module after its parts."""

    def key(name: str) -> tuple[str, bool, str]:
        first = first_use(name)
        # "/" is the character after ".", which starts the name of a part.
        repeat = by_value(name.removeprefix(first))
        return repeat, is_model_output(name), by_value(first) + "/"

    return sorted(names, key=key)


def listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def one_or_several(texts: str | Iterable[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


class Globs(tuple[str, ...]):
    """Those of `only` or `exclude`. Plain names are looked up, as there may be one a tensor."""

    def select(self, names: Iterable[str]) -> bool:
        """Whether there is no glob, or one matches any of `names`."""
        return not self or any(
            form in self._as_names or any(fnmatch.fnmatchcase(form, glob) for glob in self._wild)
            for form in _forms(names)
        )

    def idle(self, names: Iterable[str]) -> Iterator[str]:
        """Those that match none of `names`."""
        forms = set(_forms(names)) if self else set()
        for glob in self._as_names:
            if glob not in forms and not (glob in self._wild and fnmatch.filter(forms, glob)):
                yield glob

    @functools.cached_property
    def _as_names(self) -> Collection[str]:
        return dict.fromkeys(self)

    @functools.cached_property
    def _wild(self) -> Collection[str]:
        return dict.fromkeys(filter(_WILDCARD.search, self))


class Selection(NamedTuple):
    """The tensors that `only` and `exclude` leave to be compared."""

    only: Globs
    exclude: Globs

    @classmethod
    def of(cls, only: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> Self:
        return cls(Globs(one_or_several(only)), Globs(one_or_several(exclude)))

    def holds(self, names: Sequence[str]) -> bool:
        """For all the names of one tensor."""
        return self.only.select(names) and not (self.exclude and self.exclude.select(names))


def _forms(names: Iterable[str]) -> Iterator[str]:
    """A name brings its repeats along."""
    return (form for name in names for form in (name, first_use(name)))


class Renaming:
    """Rules such as `l_out-{n}=h.{n}`, which work in both directions.

    `{n}` stands for a number, and any other placeholder for any text.
    """

    def __init__(self, rules: str | Iterable[str] | Mapping[str, str] | None) -> None:
        if isinstance(rules, Mapping):
            pairs = list(rules.items())
        else:
            pairs = [_sides(rule) for rule in one_or_several(rules)]
        for left, right in pairs:
            if set(_PLACEHOLDER.findall(left)) != set(_PLACEHOLDER.findall(right)):
                raise ValueError(
                    f"the map rule {f'{left}={right}'!r} needs the same placeholders on both sides"
                )
        self._has_rules = bool(pairs)
        self._forward = _OneWay(pairs)
        self._backward = _OneWay([(right, left) for left, right in pairs])

    def aliases(self, name: str) -> list[str]:
        """What the other dump may call `name`, likeliest first."""
        if not self._has_rules:
            return [name]
        return [*self._forward.renamed(name), name, *self._backward.renamed(name)]

    def partners(
        self, expected: Collection[str], others: Iterable[str], selection: Selection
    ) -> dict[str, str]:
        """For each selected name of `expected` that has one, its name among `others`."""
        found: dict[str, str] = {}
        for other in others:
            name = next(filter(expected.__contains__, self.aliases(other)), None)
            if name is None or not selection.holds([other, *self.aliases(name)]):
                continue
            if found.setdefault(name, other) != other:
                raise ValueError(
                    f"the map joins both {found[name]!r} and {other!r} to {name!r}; "
                    "narrow a rule, or add one that renames the other"
                )
        return found


class _OneWay:
    """Rules without placeholders are looked up, since there may be one a tensor."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._rules = [(_pattern(source), template) for source, template in pairs]
        self._numbers: dict[str | None, list[int]] = {}  # under None, those with placeholders
        for number, (source, _) in enumerate(pairs):
            key = None if _PLACEHOLDER.search(source) else source
            self._numbers.setdefault(key, []).append(number)

    def renamed(self, name: str) -> Iterator[str]:
        first = first_use(name)
        numbers = [n for key in {None, name, first} for n in self._numbers.get(key, ())]
        for pattern, template in map(self._rules.__getitem__, sorted(numbers)):
            if found := pattern.fullmatch(name):
                yield _filled(template, found)
            elif found := pattern.fullmatch(first):
                yield _filled(template, found) + name.removeprefix(first)


def _sides(rule: str) -> tuple[str, str]:
    left, _, right = (side.strip() for side in rule.partition("="))
    if not left or not right or "=" in right:
        raise ValueError(
            f"the map rule {rule!r} must be two names and one '=', as in 'l_out-{{n}}=h.{{n}}'"
        )
    return left, right


def _pattern(template: str) -> re.Pattern[str]:
    parts = _PLACEHOLDER.split(template)
    pattern, seen = re.escape(parts[0]), set()
    for key, text in zip(parts[1::2], parts[2::2], strict=True):
        group = f"(?P={key})" if key in seen else f"(?P<{key}>{'[0-9]+' if key == 'n' else '.+?'})"
        pattern += group + re.escape(text)
        seen.add(key)
    return re.compile(pattern, re.DOTALL)


def _filled(template: str, found: re.Match[str]) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: found[placeholder[1]], template)
