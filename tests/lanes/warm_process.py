"""Runs trials one after another in this process, as a host does but without Ray, and prints what they give."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

from sweepfleet.orchestrator.lanes.fresh_start import FreshStart

code, payload = pickle.loads(Path(sys.argv[1]).read_bytes())
code.install()
fresh = FreshStart(*code.loader(payload))
found = []
for mischief in sys.argv[2:]:
    with tempfile.TemporaryDirectory() as folder:
        seen = fresh.code(mischief, folder)
    found.append({"seen": seen, "sound": fresh.renew()})
print(json.dumps(found))
