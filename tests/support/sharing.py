"""Another process, which runs what a test tells it to."""

import os
import select
import subprocess
import sys
from ast import literal_eval

# Runs each line that it is sent, and answers with the value or the exception.
WORKER = """
import os, sys, numpy as np, tenspan as ts
for line in sys.stdin:
    try:
        try:
            code = compile(line, "line", "eval")
        except SyntaxError:
            code = compile(line, "line", "exec")
        answer = True, eval(code)
    except Exception as error:
        answer = False, f"{type(error).__name__}: {error}"
    print(repr(answer), flush=True)
"""


class Worker:
    def __init__(self, **environment):
        self.process = subprocess.Popen(
            [sys.executable, "-c", WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 60)[0], f"no answer to {line}"
        return literal_eval(self.process.stdout.readline() or "False, 'the process ended'")

    def __call__(self, line):
        succeeded, value = self.ask(line)
        assert succeeded, value
        return value

    def error(self, line):
        succeeded, value = self.ask(line)
        assert not succeeded, value
        return value

    def kill(self):
        self.process.kill()
        self.process.communicate(timeout=60)
