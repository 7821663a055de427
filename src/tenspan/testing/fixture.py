"""The work of the pytest fixture `check_golden`: finding, checking and updating a golden."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tenspan.testing.runs import (
    VALUES,
    Run,
    describe,
    holds_run,
    is_from_reference,
    stop_length,
    values_in,
    without_copies,
)
from tenspan.testing.verification.policy import RULES, Policy, as_policy
from tenspan.testing.verification.verify import Report, verify

_MAX_NAME_BYTES = 200  # File systems allow 255.


class Golden:
    """The golden of one test.

    It lies at `goldens/<test name>`, unless the test has one of its own at
    `goldens/<module>.<classes>.<test name>`. An update writes there if other tests have its name.
    """

    def __init__(self, test_file: Path, classes: list[str], name: str, is_inherited: bool) -> None:
        self._test_file, self._name, self._is_inherited = test_file, name, is_inherited
        self._shared = golden_folder(test_file, name)
        self._own = golden_folder(test_file, ".".join([test_file.stem, *classes, name]))

    @property
    def folder(self) -> Path:
        return self._own if holds_run(self._own) else self._shared

    def check(
        self, run: Run, policy: str | Policy, options: dict[str, Any], is_stored: bool = True
    ) -> Report:
        """Raises `AssertionError` unless `run` passes. `is_stored` says that an update takes it."""
        __tracebackhide__ = True
        if not holds_run(folder := self.folder):
            greedy_first = 'check a greedy run before the one that "differs", and '
            first = "" if can_be_golden(policy) else greedy_first
            raise AssertionError(
                f"there is no golden at {folder}: {first}write it with pytest --tenspan-update"
                + self._about_unused_golden()
            )
        golden = Run.load(folder)
        if report := verify(golden, run, policy, **options):
            return report
        if reason := _reason_to_keep(golden, run):
            remedy = f"--tenspan-update keeps it, because {reason}: delete it to replace it"
        elif is_stored:
            remedy = "--tenspan-update replaces it"
        else:
            remedy = "a test has one golden, its first run: to store another, parametrise the test"
        raise AssertionError(f"{report}\nthe golden is {folder}; {remedy}")

    def update(
        self, run: Run, policy: str | Policy, options: dict[str, Any], is_known_bad: bool = False
    ) -> str:
        """Makes `run` the golden unless the present one must be kept, and says what it did."""
        __tracebackhide__ = True
        if not isinstance(run, Run):
            raise TypeError(f"check_golden takes a Run, not a {type(run).__name__}")
        folder = self.folder
        if holds_run(folder) and (reason := _reason_to_keep(Run.load(folder), run)):
            return f"kept {folder}, because {reason}"
        if is_known_bad:
            return f"kept {folder} as it was, because the test is marked xfail"
        golden = without_copies(run)
        if not (report := verify(golden, run, policy, **options)):
            raise AssertionError(
                f"this run fails against itself, so {folder} is unchanged:\n{report}"
            )
        if fault := _unfinished_output(run):
            raise AssertionError(f"{fault}, so {folder} is unchanged")
        target = self._own if self._name_is_shared() else folder
        golden.save(target)
        if target != folder and holds_run(folder):
            return f"wrote {target}; other tests of this name may still use {folder}"
        return f"wrote {target}{self._about_unused_golden()}"

    def _about_unused_golden(self) -> str:
        plain = golden_folder(self._test_file, self._name.partition("[")[0])
        if plain == self._shared or not holds_run(plain):
            return ""
        return f"; {plain} is not used, as each set of parameters has a golden of its own"

    def _name_is_shared(self) -> bool:
        """This reads the source files, because pytest may have collected only some of them."""
        definition = re.compile(rb"\bdef +%b\b" % re.escape(self._name.partition("[")[0].encode()))
        sources = (path for path in self._test_file.parent.glob("*.py") if path.is_file())
        count = sum(len(definition.findall(path.read_bytes())) for path in sources)
        return self._is_inherited or count != 1


def golden_folder(test_file: Path, test_name: str) -> Path:
    """A parameter may put anything in a test's name, and must not lead to another folder."""
    name = re.sub(r"[%/\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", test_name)
    if len(raw := name.encode()) > _MAX_NAME_BYTES:
        start = raw[:_MAX_NAME_BYTES].decode(errors="ignore")
        name = f"{start}-{hashlib.sha256(raw).hexdigest()[:12]}"
    return test_file.parent / "goldens" / name


def can_be_golden(policy: str | Policy) -> bool:
    """A run that must differ from its golden cannot be that golden."""
    return RULES[as_policy(policy).name].follows_golden


def _reason_to_keep(golden: Run, run: Run) -> str | None:
    """Why an engine's run must not take this golden's place, if it must not."""
    if is_from_reference(golden):
        return "it was recorded from a reference model"
    if lost := [name for name in VALUES if _holds(golden, name) and not _holds(run, name)]:
        return f"it holds {lost[0]}, which this run lacks"
    return None


def _holds(run: Run, name: str) -> bool:
    return any(name in values_in(output) for output in run.outputs.values())


def _unfinished_output(run: Run) -> str | None:
    """Describes the first output that does not end where the run's settings end it."""
    has_end = bool(run.end_ids) and not run.ignore_eos
    for key, output in run.outputs.items():
        count, expected = len(output.tokens), stop_length(run, output.tokens)
        if expected is not None and count > expected:
            return f"{describe(*key)} has {count} tokens, but should have ended after {expected}"
        # With neither an end token nor a limit, only an empty output is known to be unfinished.
        if not (count or expected is not None or has_end):
            return f"{describe(*key)} is unfinished: it has no tokens, not even an end token"
        if count != expected and (expected is not None or has_end):
            return (
                f"{describe(*key)} is unfinished: its {count} tokens neither end with an end "
                "token nor reach max_new_tokens (if the engine leaves out its end token or has "
                "stop strings, make the run without end_id and max_new_tokens)"
            )
    return None
