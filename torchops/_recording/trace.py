"""Reads traces. They are lines of JSON, so nothing in one is run. docs/verify.md has the format."""

import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAGIC = "torchops trace"
VERSION = 1

_HEADER = re.compile(rb'[0-9a-f]{8} \["torchops trace", ?(\d{1,9})[],]')
_BOM = b"\xef\xbb\xbf"


class TraceError(Exception):
    """A file is not a trace that this version can read."""


class Site(NamedTuple):
    file: str
    line: int
    module: str
    bookkeeping: bool


class Value(NamedTuple):
    """A tensor at one moment, or a number that went to Python."""

    storage: int  # 0 for a number
    view: int
    shape: str  # as "float32[2, 3]"
    hash: str | None
    flags: str  # w: it fills its storage; p: it is a parameter


class Call(NamedTuple):
    step: int
    site: Site | None
    name: str
    role: str
    flags: str  # b: in a backward pass; o: in an optimizer's step
    arguments: str
    generator: tuple[str, str, str] | None  # its device, seed and state
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Replay(NamedTuple):
    site: Site | None
    name: str
    verdict: str


def _typed(values: list[Any], *types: type) -> list[Any]:
    if tuple(map(type, values)) != types:
        raise ValueError("a field has the wrong type")
    return values


def _values(rows: list[Any]) -> tuple[Value, ...]:
    values = tuple(map(Value._make, rows))
    for storage, view, shape, digest, flags in values:
        if not type(storage) is type(view) is int or not (
            type(shape) is type(flags) is type(digest or "") is str
        ):
            raise ValueError("a tensor's field has the wrong type")
    return values


@contextlib.contextmanager
def _damage_is_named(path: Path, place: list[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise TraceError(f"{path} is damaged at line {place[0]}: {error}") from None


@dataclasses.dataclass
class Process:
    """One section of a trace. Its calls stay in the file until they are asked for."""

    path: Path
    versions: dict[str, Any]
    offset: int
    lines: range
    name: str = "main"
    is_worker: bool = False
    launched: int = 0
    is_partial: bool = False
    sites: dict[int, Site | None] = dataclasses.field(default_factory=lambda: {0: None})
    threads: set[int] = dataclasses.field(default_factory=set)
    training_threads: set[int] = dataclasses.field(default_factory=set)
    # The hash of each storage that was alive at the end. None if the section was cut short.
    alive: dict[int, str] | None = None
    steps: int = 0

    def _rows(self, prefix: bytes, place: list[int]) -> Iterator[list[Any]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for place[0], line in zip(self.lines, file, strict=False):
                if line.startswith(prefix, 9):
                    yield json.loads(line[9:].decode())

    def calls(self, thread: int) -> Iterator[Call]:
        with _damage_is_named(self.path, place := [0]):
            for row in self._rows(b'["call",%d,' % thread, place):
                step, site, *texts = _typed(row[2:8], int, int, str, str, str, str)
                generator, inputs, outputs = row[8:]
                generator = generator and tuple(_typed(generator, str, str, str))
                fields = step, self.sites[site], *texts, generator or None
                yield Call._make((*fields, _values(inputs), _values(outputs)))

    def replays(self) -> Iterator[Replay]:
        with _damage_is_named(self.path, place := [0]):
            for row in self._rows(b'["replay",', place):
                site, name, verdict = _typed(row[1:], int, str, str)
                yield Replay(self.sites[site], name, verdict)

    def _take(self, text: bytes) -> None:
        if text.startswith(b'["call",'):
            self.threads.add(int(text[8 : text.index(b",", 8)]))
            return
        kind, *fields = json.loads(text)
        if kind == "site":
            number, *site = _typed(fields, int, str, int, str, bool)
            self.sites[number] = Site(*site)
        elif kind == "process":
            self.name, self.is_worker, self.launched = _typed(fields, str, bool, int)
        elif kind == "trains":
            self.training_threads.update(_typed(fields, int))
        elif kind == "partial":
            self.is_partial = True
        elif kind == "end":
            self.steps, alive = _typed(fields, int, list)
            self.alive = dict(_typed(pair, int, str) for pair in alive)
        elif kind != "replay":
            raise ValueError(f"no line is of the kind {kind!r}")


def looks_like_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return _HEADER.match(file.read(64).removeprefix(_BOM)) is not None


def read(path: Path) -> list[Process]:
    """Check every line, and return the sections."""
    processes: list[Process] = []
    with _damage_is_named(path, place := [0]), path.open("rb") as file:
        if not looks_like_trace(path):
            raise TraceError(
                f"{path} is not a torchops trace" if file.read(1) else f"{path} is empty"
            )
        checksum = offset = 0
        for number, whole_line in enumerate(file, 1):
            place[0], offset = number, offset + len(whole_line)
            # Line ends and a mark of the encoding are what a copy to Windows changes.
            line = whole_line.removeprefix(_BOM).rstrip()
            if not line:
                continue
            if header := _HEADER.match(line):
                if not 1 <= (version := int(header[1])) <= VERSION:
                    raise TraceError(
                        f"{path} has format version {version}, and this torchops reads up to "
                        f"version {VERSION}; compare it with a newer torchops"
                    )
                checksum = 0
            checksum = zlib.crc32(text := line[9:], checksum)
            if line[:9] != b"%08x " % checksum:
                if processes and not whole_line.endswith(b"\n"):
                    break  # A crash cut it short.
                raise ValueError("its checksum does not match")
            if header:
                versions = _typed(json.loads(text), str, int, dict)[2]
                processes.append(Process(path, versions, offset, range(0)))
                first = number + 1
            else:
                processes[-1]._take(text)
                processes[-1].lines = range(first, number + 1)
    return processes
