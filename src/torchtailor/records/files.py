"""Versioned JSON files, written atomically and read with care."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtailor.errors import InputError
from torchtailor.records.codec import Mismatch, Record, decode, fields_of

StrPath = str | os.PathLike[str]
Document = dict[str, Any]

MAX_FILE_BYTES = 1024**3
"""A profile takes about 250 bytes an op."""
MAX_NESTING = 100
_TOO_DEEP = f"it is nested too deeply; the limit is {MAX_NESTING} levels"

_encode = json.JSONEncoder(default=fields_of, allow_nan=False).encode


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of file: a record's fields, after a `kind` and a `version`."""

    kind: str
    version: int = 1
    migrations: Mapping[int, Callable[[Document], Document]] = dataclasses.field(default_factory=dict)
    """`migrations[n]` turns a document of version n into one of version n + 1."""

    def dumps(self, record: Any) -> str:
        fields = fields_of(record)
        if fields.keys() & {"kind", "version"}:
            raise TypeError("A file's outermost record cannot have a field named `kind` or `version`.")
        return _layout({"kind": self.kind, "version": self.version, **fields}) + "\n"

    def save(self, record: Any, path: StrPath) -> None:
        write_text(path, self.dumps(record))

    def load(self, cls: type[Record], path: StrPath) -> Record:
        return self.parse(cls, read_json(path), path)

    def parse(self, cls: type[Record], document: Document, path: StrPath) -> Record:
        """Build a record from the document that was read from `path`."""
        if (kind := document.get("kind")) != self.kind:
            found = f"its kind is {kind!r}" if isinstance(kind, str) else 'it has no "kind"'
            raise InputError(f"{path} is not a torchtailor {self.kind}: {found}.")
        try:
            for version in range(self._version_of(document, path), self.version):
                document = self.migrations[version](document)
            return decode(cls, {key: document[key] for key in document if key not in ("kind", "version")})
        except Mismatch as error:
            raise InputError(f"{path} is a damaged {self.kind}: {error}.") from None

    def _version_of(self, document: Document, path: StrPath) -> int:
        version = document.get("version")
        if not isinstance(version, int | float) or version is True or version < 1 or version % 1:
            raise Mismatch('needs a "version" that is a whole number from 1')
        if version > self.version:
            raise InputError(
                f"{path} is a {self.kind} of format version {version}, which is newer than this torchtailor "
                f"reads (up to {self.version}). Upgrade torchtailor."
            )
        return int(version)


def read_json(path: StrPath) -> Document:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    content = _read_bytes(path)
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        is_loose = error.doc[error.pos : error.pos + 1] in ("/", "#", "}", "]", "'")
        hint = ". JSON has no comments, trailing commas or single quotes" if is_loose else ""
        problem = place + hint if error.doc.strip() else "it is empty"
    except UnicodeDecodeError:
        problem = "it is not text in UTF-8 or UTF-16"
    except RecursionError:
        problem = _TOO_DEEP
    except ValueError as error:
        problem = str(error)
    else:
        if not isinstance(document, dict):
            problem = "it should hold one object, {...}"
        elif _is_too_deep(document):
            problem = _TOO_DEEP
        else:
            return document
    raise InputError(f"Cannot read {path} as JSON: {problem}.")


def write_text(path: StrPath, text: str, *, make_folder: bool = False) -> None:
    """Replace a file whole or not at all, even on Ctrl-C or a full disk."""
    target = as_path(path)
    content = text.encode(errors="backslashreplace")
    with writing(path):
        if make_folder:
            with contextlib.suppress(FileExistsError):  # a file in its place, which is reported below
                target.parent.mkdir(parents=True, exist_ok=True)
        if _is_stream(target):
            target.write_bytes(content)
        else:
            _replace(Path(os.path.realpath(target)), content)


def check_writable(path: StrPath) -> None:
    """Raise now what `write_text` would raise about the path, and leave nothing behind."""
    target = as_path(path)
    with writing(path):
        if not _is_stream(target):
            tempfile.TemporaryFile(dir=Path(os.path.realpath(target)).parent).close()


def existing(path: StrPath) -> Path | None:
    """The file or folder that a user names, or `None` if there is none. Any other obstacle is an error."""
    found = as_path(path)
    try:
        found.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return found if os.fspath(path) else None  # Path("") is the current folder


def as_path(path: object) -> Path:
    """A user's path with `~` expanded, if the system can take it at all."""
    if isinstance(path, str | os.PathLike):
        with contextlib.suppress(TypeError, UnicodeError):
            if b"\0" not in os.fsencode(path):
                return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (Path's raises on ~draft)
    raise InputError(f"Expected the path of a file, not {path!r:.80}.")


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InputError(f"Cannot write {path}: {reason}.") from None


def _is_stream(target: Path) -> bool:
    """A pipe or a terminal must not be replaced. `Path.exists` would take a loop of links for no file."""
    try:
        return not stat.S_ISREG(target.stat().st_mode)
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def fatal_signals_held() -> Iterator[None]:
    """A signal without a handler ends the process on the spot, and would leave a draft behind."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [s for s in (signal.SIGINT, signal.SIGTERM) if is_main and signal.getsignal(s) is signal.SIG_DFL]
    held: list[int] = []
    for each in fatal:
        signal.signal(each, lambda number, _: held.append(number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)
        for number in held:
            signal.raise_signal(number)


@fatal_signals_held()
def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".torchtailor-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _read_bytes(path: StrPath) -> bytes:
    too_large = InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a JSON file.")
    content = bytearray()
    try:
        with as_path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise too_large
            while block := file.read(2**20):  # A pipe tells no size in advance.
                content += block
                if len(content) > MAX_FILE_BYTES:
                    raise too_large
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return bytes(content)


def _is_too_deep(document: Document) -> bool:
    """What reads a document recurses, with several frames for each level."""
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        groups = (each.values() if type(each) is dict else each for each in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Document:
    document = dict(pairs)
    for key, value in pairs if len(document) < len(pairs) else ():
        if value != document[key]:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values")
    return document


def _layout(value: Any, indent: str = "") -> str:
    """JSON with a line for each field and for each record of a collection, so that `diff` and `grep` work."""
    inner = indent + "  "
    fields = fields_of(value) if dataclasses.is_dataclass(value) else {}
    if not indent or any(map(_holds_records, fields.values())):
        lines = [f"{_encode(name)}: {_layout(item, inner)}" for name, item in (fields or value).items()]
    elif not _holds_records(value):
        return _encode(value)
    elif isinstance(value, dict):
        lines = [f"{_encode(str(key))}: {_encode(item)}" for key, item in value.items()]
    else:
        return f"[\n{inner}" + f",\n{inner}".join(map(_encode, value)) + f"\n{indent}]"
    return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"


def _holds_records(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return dataclasses.is_dataclass(next(iter(items), None))
