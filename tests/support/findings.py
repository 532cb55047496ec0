"""Reads what `sweepfleet check --json` printed."""


class Findings:
    def __init__(self, printed):
        self.document, self.printed = printed.json, printed.out + printed.err
        self._lines = {f"{each['part']}: {each['check']}": each for each in self.document["checks"]}

    def having(self, status):
        """The message of each line with this status, by a name such as "store: write"."""
        return {name: each["message"] for name, each in self._lines.items() if each["status"] == status}

    def fault(self, name):
        assert self._lines[name]["status"] == "fault", self.printed
        return self._lines[name]["message"]
