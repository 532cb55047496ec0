"""The manual's code blocks, and how a reader uses them."""

import re
import textwrap
from pathlib import Path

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
