"""A scoreboard of `verify`'s verdicts on correct and faulty engines, beside other rules."""
