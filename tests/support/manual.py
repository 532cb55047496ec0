"""The manual's code blocks, and how a reader uses them."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.daemons import BIN

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "src/sweepfleet/demo/project/README.md"]

# With `sf.Fleet(..., x=1)`, a page asks its reader to add an argument to the starter's fleet.
ADDITION = r"sf\.Fleet\(\s*\.\.\.,"


def code_blocks(markdown):
    """Each block's language and text."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", markdown, re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in found]


def as_addition(code):
    """Text that, at the end of fleet.py, does what the block asks for."""
    return "\nimport dataclasses\n" + re.sub(ADDITION, "dataclasses.replace(fleet,", code)


def as_script(blocks):
    """A shell script that follows the blocks in order."""
    script = ""
    for language, text in blocks:
        if language == "sh":
            script += text
        elif language == "python" and re.search(ADDITION, text):
            script += f"cat >> fleet.py <<'END'\n{as_addition(text)}END\n"
        elif language == "python":
            script += f"python <<'END'\n{text}END\n"
    return script


def follow(script, folder, env=None):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def steps(page, first, last=None):
    """The blocks of a page, from one heading to another."""
    text = (ROOT / page).read_text()
    return code_blocks(text[text.index(first) : text.index(last) if last else None])


def models_in_forecasts(project):
    """By region. A test that runs past midnight writes two days' forecasts, of which the later counts."""
    rows = pq.read_table(project / "forecasts").sort_by("run_date").to_pylist()
    return {row["region"]: row["model_id"] for row in rows}
