"""Programs that `.ci/system-packages` installs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    """Its path. Without it the test is skipped, except in CI."""
    if path := shutil.which(name):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is not installed: .ci/system-packages installs it")


def output_of(name, *arguments, **options):
    result = subprocess.run(
        [program(name), *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
