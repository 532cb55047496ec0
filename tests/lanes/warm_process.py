"""Runs trials one after another in this process, as a host does but without Ray, and prints what they give."""

import json
import pickle
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sweepfleet.orchestrator.lanes.fresh_start import FreshStart

code, payload = pickle.loads(Path(sys.argv[1]).read_bytes())
code.install()
fresh = FreshStart(lambda: code.load(payload, lend_classes=True))
found = []
for mischief in sys.argv[2:]:
    with ThreadPoolExecutor(1) as thread, tempfile.TemporaryDirectory() as folder:
        seen = thread.submit(fresh.code, mischief, folder).result()
    found.append({"seen": seen, "sound": fresh.renew()})
print(json.dumps(found))
