"""The scoreboard's tables for one set of models, as rows and as Markdown."""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.verdicts.judge import CALIBRATED, RULES, Outcome

Row = dict[str, Any]


def tables(outcomes: list[Outcome]) -> dict[str, list[Row]]:
    """Each table by its title. A count that names no rule is the calibrated rule's."""
    main = [o for o in outcomes if o.case.engine.precision == "bf16"]
    others = [o for o in outcomes if o.case.engine.precision != "bf16"]
    pretrained = [o for o in main if o.case.model.repository]
    by_model = _groups(main, lambda o: o.case.model.name)
    return {
        "Rules, in bfloat16": [_rule(rule, main) for rule in RULES],
        "Rules, in bfloat16, on the pretrained models alone": [_rule(r, pretrained) for r in RULES],
        "By model": [
            {"model": name} | _summary(group) for name, group in (by_model | {"all": main}).items()
        ],
        "By fault": [_fault(name, group) for name, group in _by_engine(_faulty(main)).items()],
        "Correct bfloat16 engines": [_engine(*pair) for pair in _by_engine(_correct(main)).items()],
        "Correct engines of other precisions": [
            _engine(name, group) for name, group in _by_engine(others).items()
        ],
        "Misses": [_miss(outcome) for outcome in outcomes if outcome.miss],
    }


def markdown(title: str, found: dict[str, list[Row]]) -> str:
    lines = [f"# {title}"]
    for name, rows in found.items():
        lines += ["", f"## {name}", ""]
        if rows:
            lines += [_line(rows[0]), _line("---" for _ in rows[0])]
        lines += [_line(row.values()) for row in rows] or ["None."]
    return "\n".join(lines) + "\n"


def _rule(rule: str, outcomes: list[Outcome]) -> Row:
    row: Row = {"rule": rule}
    for kind, group in ("correct", _correct(outcomes)), ("faulty", _faulty(outcomes)):
        row[f"{kind} runs"] = len(group)
        row[f"{kind}: failed"] = _count(group, "fail", rule)
        row[f"{kind}: inconclusive"] = _count(group, "inconclusive", rule)
    return row


def _summary(outcomes: list[Outcome]) -> Row:
    row = _rule(CALIBRATED, outcomes)
    del row["rule"]
    return row | _explained(_faulty(outcomes))


def _fault(name: str, outcomes: list[Outcome]) -> Row:
    return {"fault": name} | _verdicts(outcomes) | _explained(outcomes) | _peers(outcomes)


def _engine(name: str, outcomes: list[Outcome]) -> Row:
    precision = outcomes[0].case.engine.precision
    return {"engine": name, "precision": precision} | _verdicts(outcomes) | _peers(outcomes)


def _miss(outcome: Outcome) -> Row:
    return {
        "run": outcome.case.name,
        "miss": outcome.miss,
        "verdict": outcome.verdict,
        "noise ratio": _ratios([outcome]),
        "cause": outcome.cause or "",
        "blind to": ", ".join(outcome.blind_to),
    }


def _verdicts(outcomes: list[Outcome]) -> Row:
    return {
        "runs": len(outcomes),
        "noise ratio": _ratios(outcomes),
        "failed": _count(outcomes, "fail"),
        "inconclusive": _count(outcomes, "inconclusive"),
    }


def _explained(outcomes: list[Outcome]) -> Row:
    return {
        "failed or named in blind_to": sum(o.failed_or_named for o in outcomes),
        "failed with the right cause": sum(o.cause_is_right for o in outcomes),
    }


def _peers(outcomes: list[Outcome]) -> Row:
    return {f"failed by {r}": _count(outcomes, "fail", r) for r in RULES if r != CALIBRATED}


def _ratios(outcomes: list[Outcome]) -> str:
    ratios = sorted(o.noise_ratio for o in outcomes if o.noise_ratio is not None)
    return " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in ratios[:1] + ratios[-1:]))


def _count(outcomes: list[Outcome], verdict: str, rule: str = CALIBRATED) -> int:
    return sum(outcome.verdicts[rule] == verdict for outcome in outcomes)


def _correct(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if not outcome.case.engine.faulty]


def _faulty(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.case.engine.faulty]


def _by_engine(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    return _groups(outcomes, lambda outcome: outcome.case.engine.name)


def _groups(outcomes: list[Outcome], key: Callable[[Outcome], str]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"
