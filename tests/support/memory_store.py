"""A store in memory, whose users can be paused or killed before each operation."""

import io
import time
from contextlib import contextmanager

from sweepfleet.cache.store import Store
from sweepfleet.cache.store.backends import FileInfo


class Killed(BaseException):
    """Stands for a kill: no handler of the product's takes it."""


class MemoryBackend:
    creates_exclusively, chunk = True, 2**20

    def __init__(self):
        self.files = {}

    def read(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def read_range(self, path, offset, size):
        return self.read(path)[offset : offset + size]

    read_part = read_range

    def read_many(self, paths):
        return [self.read(path) if path in self.files else None for path in paths]

    def put(self, path, content, *, exclusive, durable):
        if exclusive and path in self.files:
            raise FileExistsError(path)
        self.files[path] = content

    @contextmanager
    def writer(self, path):
        yield (file := io.BytesIO())
        self.files[path] = file.getvalue()

    def exists(self, path):
        return path in self.files

    def walk(self, folder):
        found = ((path, content) for path, content in self.files.items() if path.startswith(folder and f"{folder}/"))
        return [FileInfo(path, len(content), time.time()) for path, content in found]

    def names(self, folder):
        return list({file.path.removeprefix(f"{folder}/").partition("/")[0] for file in self.walk(folder)})

    def delete(self, path):
        self.files.pop(path, None)

    def delete_many(self, paths):
        for path in paths:
            self.delete(path)


class _Intercepted:
    def __init__(self, backend, before):
        self._backend, self._before = backend, before

    def __getattr__(self, name):
        if not callable(real := getattr(self._backend, name)):
            return real
        return lambda *arguments, **options: (self._before(name, *arguments[:1]), real(*arguments, **options))[1]

    def delete_many(self, paths):
        for path in paths:
            self._before("delete", path)
            self._backend.delete_many([path])


def memory_store():
    store = Store("memory://")
    store.__dict__["_backend"] = MemoryBackend()
    return store


def intercepted(store, before):
    """The same store, for a user who calls `before(operation, path)` first."""
    view = Store(store.url, patience=0)
    view.__dict__["_backend"] = _Intercepted(store._backend, before)
    return view
