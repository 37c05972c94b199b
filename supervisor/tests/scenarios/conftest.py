"""These tests follow one guest through its life, so each file's tests run in order and build on each other."""

import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def sh():
    def run(script, status=0, **variables):
        """What the script printed, on both streams."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | variables}
        done = subprocess.run(["sh", "-ec", script], text=True, **options)
        print(f"$ {script}\n{done.stdout[-6000:]}")
        assert status in (None, done.returncode)
        return done.stdout.strip()

    return run
