"""`audit`: sending probes to an engine, and judging what comes back by `verify`'s rules."""
