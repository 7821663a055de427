"""The fuzz targets still fit the parsers."""

import importlib

import pytest

from fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_not_a_part_of_one(name, tmp_path):
    target = importlib.import_module(f"fuzz.{name}")
    seeds = list(target.seeds())
    assert [seed for seed in seeds if not target.check(seed, tmp_path)] == []
    assert not target.check(seeds[0][:-1], tmp_path)
