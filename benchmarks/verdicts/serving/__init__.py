"""The scoreboard of `audit`: a small serving engine, and faults that need a condition."""
