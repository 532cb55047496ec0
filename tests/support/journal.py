"""A log that training functions write themselves, so that tests need not take the product's word."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Journal:
    file: Path

    def write(self, **entry):
        line = json.dumps({"pid": os.getpid(), "time": time.time(), **entry}, default=str) + "\n"
        with self.file.open("a") as stream:
            stream.write(line)

    def read(self, **matching):
        lines = self.file.read_text().splitlines(keepends=True) if self.file.exists() else []
        entries = [json.loads(line) for line in lines if line.endswith("\n")]
        return [entry for entry in entries if all(entry.get(name) == value for name, value in matching.items())]

    def wait_for(self, count=1, timeout=120, **matching):
        deadline = time.monotonic() + timeout
        while len(entries := self.read(**matching)) < count:
            assert time.monotonic() < deadline, f"The journal has {len(entries)} of {count} entries like {matching}"
            time.sleep(0.02)
        return entries
