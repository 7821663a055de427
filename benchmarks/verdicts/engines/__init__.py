"""The engines that the scoreboard runs. Each decodes greedily with a KV cache."""
