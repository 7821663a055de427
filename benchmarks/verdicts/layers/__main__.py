"""Judges correct and faulty ports by `replay`, by `diff` and by two fixed rules."""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.verdicts.layers.faults import FAULTS, Fault
from benchmarks.verdicts.layers.models import MODELS, SETS, Model
from benchmarks.verdicts.layers.ports import PORTS, Port, as_an_engine_dumps, layer_names
from benchmarks.verdicts.tables import Row, markdown
from tenspan.testing import Diff, diff, replay

MIN_COSINE = 0.999
EXACT = Port("the reference", torch.float32)
BY_VALUE = "replay, layers only, by value"


class Named(NamedTuple):
    """A rule's verdict, and the tensor that it named first."""

    verdict: str
    first: str | None


class Outcome(NamedTuple):
    rule: str
    model: str
    port: str
    fault: Fault | None
    named: Named
    culprit: str | None


def _first_of(names: Iterator[str]) -> Named:
    first = next(names, None)
    return Named("pass" if first is None else "fail", first)


def _without_a_model(found: Diff) -> dict[str, Named]:
    floats = [t for t in found.tensors if "float" in (t.actual_dtype or "")]
    return {
        "diff": Named(found.verdict, found.first_bad),
        "fixed limits": _first_of(t.name for t in floats if t.exceeded),
        f"cosine under {MIN_COSINE}": _first_of(
            t.name for t in floats if (t.cosine or 1) < MIN_COSINE
        ),
    }


def outcomes(model: Model, ports: list[Port], faults_each: int, seed: int) -> Iterator[Outcome]:
    reference, rng = model.load(), random.Random(f"{model.name} {seed}")
    layers, faults = layer_names(model, reference), rng.sample(FAULTS, len(FAULTS))
    for number, port in enumerate(ports):
        network, inputs = port.network(model), model.inputs(seed + number)
        expected = EXACT.dump(reference, inputs)
        taken = range(number * faults_each, (number + 1) * faults_each)
        for fault in [None, *(faults[each % len(faults)] for each in taken)]:
            layer = place = None
            if fault is None:
                dump = port.dump(network, inputs)
            else:
                layer = rng.choice(layers)
                with fault.planted(network, place := fault.place(network, layer, rng)):
                    dump = port.dump(network, inputs)
            options: dict[str, Any] = {"inputs": inputs, "precision": port.precision}
            whole = replay(reference, dump, **options)
            few = replay(reference, as_an_engine_dumps(dump, layers), **options)
            named = {"replay": Named(whole.verdict, whole.first_bad)}
            named |= _without_a_model(diff(expected, dump))
            for rule, each in named.items():
                yield Outcome(rule, model.name, port.name, fault, each, place)
            each = Named(few.verdict, few.first_bad)
            yield Outcome(BY_VALUE, model.name, port.name, fault, each, layer)


def _counted(outcome: Outcome) -> dict[str, bool]:
    verdict, first = outcome.named
    if outcome.fault is None:
        return {"correct": True, "failed": verdict == "fail", "not passed": verdict != "pass"}
    return {
        "faulty": True,
        "named first": first == outcome.culprit,
        "innocent named": first not in (None, outcome.culprit),
        "passed": verdict == "pass",
    }


def tables(found: list[Outcome]) -> dict[str, list[Row]]:
    columns = "correct", "failed", "not passed", "faulty", "named first", "innocent named", "passed"
    by_rule: dict[str, Row] = defaultdict(lambda: dict.fromkeys(columns, 0))
    by_fault: dict[str, Row] = defaultdict(lambda: defaultdict(int))
    for outcome in found:
        for column, count in (counted := _counted(outcome)).items():
            by_rule[outcome.rule][column] += count
        if outcome.fault is not None:
            by_fault[outcome.fault.name]["ports"] += outcome.rule == "replay"
            by_fault[outcome.fault.name][outcome.rule] += counted["named first"]
    return {
        "By rule": [{"rule": rule} | row for rule, row in by_rule.items()],
        "Named first, by fault": [{"fault": name} | by_fault[name] for name in sorted(by_fault)],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.verdicts.layers", description=__doc__)
    parser.add_argument("--set", choices=SETS, default="blind")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="instead of a set")
    parser.add_argument("--ports", default="", help="only the ports whose names contain this")
    parser.add_argument("--faults", type=int, default=2, help="for each port of each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()

    found = []
    ports = [port for port in PORTS if options.ports in port.name]
    for model in [MODELS[name] for name in options.models or ()] or SETS[options.set]:
        for outcome in outcomes(model, ports, options.faults, options.seed):
            found.append(outcome)
            rule, _, port, fault, named, culprit = outcome
            if rule.startswith("replay"):
                is_miss = named != ("pass" if fault is None else "fail", culprit)
            else:
                is_miss = rule == "diff" and named.first not in (None, culprit)
            if is_miss:
                planted = "correct" if fault is None else f"{fault.name} in {culprit}"
                print(f"{model.name}; {port}; {planted}: {rule} gave {tuple(named)}", flush=True)
    print(markdown("Layers", tables(found)))


if __name__ == "__main__":
    main()
