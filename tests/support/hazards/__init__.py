"""Making something go wrong at each step of a call in turn. It runs in a process of its own."""
