"""`python -m tenspan`."""

from tenspan.cli.app import app

app(prog_name="tenspan")
