"""The examples in a Markdown page."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    """The text of each fenced block of this language, in order. `page` is relative to the root."""
    fences = re.findall(r"^```(\S*)\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    return [text for named, text in fences if named == language]


def run_shell(example, folder):
    """Its standard output, with this environment's `sircplus` on the path."""
    return _run(["sh", "-ec", example], folder)


def run_python(example, folder):
    return _run([sys.executable, "-c", example], folder)


def _run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "no_proxy": "*"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
