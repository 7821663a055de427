"""Making goldens, mostly by running the trusted model."""
