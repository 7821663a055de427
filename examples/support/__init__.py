"""What the examples share: two engines, faults to plant in a model, and prompts."""

from pathlib import Path

PROMPTS = Path(__file__).with_name("prompts.txt").read_text("utf-8").splitlines()
