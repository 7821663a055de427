"""The folder in which each stage leaves its results, so that a later command can resume."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.verdicts.cases import Case
from benchmarks.verdicts.engines.base import Reply
from benchmarks.verdicts.models import Checkpoint, Model
from benchmarks.verdicts.prompts import NEW_TOKENS
from tenspan.testing import Run


@dataclass(frozen=True)
class Store:
    folder: Path

    def checkpoint(self, model: Model) -> Checkpoint:
        return Checkpoint(model, self.folder / "models" / model.name)

    def has_run(self, case: Case) -> bool:
        return self._run_file(case).exists()

    def save_run(self, case: Case, prompts: list[list[int]], replies: list[Reply]) -> None:
        """Also drops the golden, which scored the tokens of an earlier run."""
        self._golden_file(case).unlink(missing_ok=True)
        path = self._run_file(case)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"prompts": prompts, "replies": [*map(asdict, replies)]}))
        partial.replace(path)

    def run(self, case: Case) -> Run:
        stored = json.loads(self._run_file(case).read_text())
        run = Run(stored["prompts"], max_new_tokens=NEW_TOKENS, ignore_eos=True)
        for request, reply in enumerate(stored["replies"]):
            steps = [{int(t): value for t, value in top.items()} for top in reply["top_log_probs"]]
            run.add(request, reply["tokens"], top_log_probs=steps)
        return run

    def has_golden(self, case: Case) -> bool:
        return self._golden_file(case).exists()

    def save_golden(self, case: Case, golden: Run) -> None:
        golden.save(self._golden_file(case).parent)

    def golden(self, case: Case) -> Run:
        return Run.load(self._golden_file(case).parent)

    def save_report(self, name: str, markdown: str, figures: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{name}.md").write_text(markdown, "utf-8")
        (self.folder / f"{name}.json").write_text(json.dumps(figures, indent=1))

    def _run_file(self, case: Case) -> Path:
        return self.folder / "runs" / f"{case.name}.json"

    def _golden_file(self, case: Case) -> Path:
        return self.folder / "goldens" / case.name / "run.safetensors"
