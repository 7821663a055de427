"""Which tensor of one dump goes with which of another."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_REPEAT = re.compile(r"#\d+\Z")


def numbered(name: str, use: int) -> str:
    return name if use == 1 else f"{name}#{use}"


def likely_order(names: Iterable[str]) -> list[str]:
    """First uses before repeats, numbers by their value, and a module after its parts."""

    def key(name: str) -> tuple[str, str]:
        first_use = _REPEAT.sub("", name)
        # "/" is the character after ".", which starts the name of a part.
        return by_value(name.removeprefix(first_use)), by_value(first_use) + "/"

    return sorted(names, key=key)


def by_value(name: str) -> str:
    """A key that sorts `h.2` before `h.10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def one_or_several(texts: str | Iterable[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def is_selected(names: Iterable[str], globs: Sequence[str]) -> bool:
    """Whether there is no glob, or one matches any of `names`. A name brings its repeats along."""
    return not globs or any(
        form == glob or fnmatch.fnmatchcase(form, glob)
        for name in names
        for form in (name, _REPEAT.sub("", name))
        for glob in globs
    )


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
        self._forward = [(_pattern(left), right) for left, right in pairs]
        self._backward = [(_pattern(right), left) for left, right in pairs]

    def aliases(self, name: str) -> list[str]:
        """What the other dump may call `name`, likeliest first."""
        if not self._forward:
            return [name]
        return [*_renamed(name, self._forward), name, *_renamed(name, self._backward)]

    def partners(
        self, expected: Collection[str], others: Iterable[str], globs: Sequence[str]
    ) -> dict[str, str]:
        """For each selected name of `expected` that has one, its name among `others`."""
        found: dict[str, str] = {}
        for other in others:
            name = next(filter(expected.__contains__, self.aliases(other)), None)
            if name is None or (globs and not is_selected([other, *self.aliases(name)], globs)):
                continue
            if found.setdefault(name, other) != other:
                raise ValueError(
                    f"the map joins both {found[name]!r} and {other!r} to {name!r}; "
                    "narrow a rule, or add one that renames the other"
                )
        return found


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


def _renamed(name: str, rules: Iterable[tuple[re.Pattern[str], str]]) -> Iterable[str]:
    first_use = _REPEAT.sub("", name)
    for pattern, template in rules:
        if found := pattern.fullmatch(name):
            yield _filled(template, found)
        elif found := pattern.fullmatch(first_use):
            yield _filled(template, found) + name.removeprefix(first_use)


def _filled(template: str, found: re.Match[str]) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: found[placeholder[1]], template)
