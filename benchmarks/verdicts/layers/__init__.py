"""The scoreboard of `replay` and `diff`: correct and faulty ports of real and tiny models."""
