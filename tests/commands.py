"""Runs the commands as a user does."""

import json
import os
import subprocess
import sys


def command_line(name, *arguments):
    return [sys.executable, "-m", f"pardec.{name}", *map(str, arguments)]


def run(name, *arguments, stdin=b"", **environment):
    done = subprocess.run(
        command_line(name, *arguments), input=stdin, capture_output=True, env=os.environ | environment
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
