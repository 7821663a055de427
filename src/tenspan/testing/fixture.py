"""What the pytest fixture `check_golden` does."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tenspan.testing.runs import Run, without_copies
from tenspan.testing.verification.policy import Policy, as_policy
from tenspan.testing.verification.verify import Report, verify

_LONGEST_NAME = 200  # bytes; file systems allow 255


def golden_folder(test_file: Path, test_name: str) -> Path:
    """A parameter may put anything in a test's name, and must not lead to another folder."""
    name = re.sub(r"[%/\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", test_name)
    if len(raw := name.encode()) > _LONGEST_NAME:
        start = raw[:_LONGEST_NAME].decode(errors="ignore")
        name = f"{start}-{hashlib.sha256(raw).hexdigest()[:12]}"
    return test_file.parent / "goldens" / name


def can_be_golden(policy: str | Policy) -> bool:
    """A run that must differ from its golden cannot be that golden."""
    return as_policy(policy).name != "differs"


def check_against(
    folder: Path, run: Run, policy: str | Policy, options: dict[str, Any], update: bool
) -> Report:
    """Raises `AssertionError` unless `run` passes. With `update`, it becomes the golden first."""
    __tracebackhide__ = True
    if update and can_be_golden(policy):
        if not isinstance(run, Run):
            raise TypeError(f"check_golden takes a Run, not a {type(run).__name__}")
        golden = without_copies(run)
        if not (report := verify(golden, run, policy, **options)):
            raise AssertionError(
                f"this run fails against itself, so {folder} is unchanged:\n{report}"
            )
        golden.save(folder)
    if not folder.exists():
        greedy_first = 'check a greedy run before the one that "differs", and '
        first = "" if can_be_golden(policy) else greedy_first
        raise AssertionError(
            f"there is no golden at {folder}: {first}write it with pytest --tenspan-update"
        )
    report = verify(Run.load(folder), run, policy, **options)
    if not report:
        raise AssertionError(f"{report}\nthe golden is {folder}; --tenspan-update replaces it")
    return report
