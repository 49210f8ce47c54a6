"""Files: reading users' text, writing whole or not at all, and finding those that we ship."""

import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from safetensors import SafetensorError

from ffd_lab._checks import check_memory

PathLike: TypeAlias = str | os.PathLike[str]


def read_text(path: PathLike, encoding: str | None = None, *, choice: bool = True) -> str:
    """`read_exactly`, with plain newlines."""
    return plain_newlines(read_exactly(path, encoding, choice=choice))


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_exactly(path: PathLike, encoding: str | None = None, *, choice: bool = True) -> str:
    """A text file. Without `encoding`: UTF-8, or what its first bytes mark.

    `choice` says whether the user has a way to name an encoding.
    """
    check_memory(f"reading {path}", 3 * Path(path).stat().st_size)
    data = Path(path).read_bytes()
    marked = json.detect_encoding(data)
    marked = "utf-8" if marked.endswith(("-le", "-be")) else marked  # those are guesses
    advice = "Save it as UTF-8."
    if choice:
        advice = "Save it as UTF-8, or name its encoding (such as cp1252 or utf-16-le)."
    try:
        text = data.decode(encoding or marked)
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not {error.encoding} text. {advice}") from None
    if "\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, so it is not {encoding or marked} text. {advice}"
        )
    return text.removeprefix("\ufeff")


def check_version(what: object, found: Any, newest: int) -> None:
    if isinstance(found, str | bool | None):
        raise ValueError(f"{what} has {found!r} for a format version, which must be a number")
    if found not in range(1, newest + 1):
        raise ValueError(
            f"{what} has format version {found}, and this ffd_lab reads up to {newest}. "
            "Upgrade ffd_lab"
        )


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def check_writable(path: PathLike) -> Path:
    """Fail before a long job, and not after it."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {path.parent} is read-only")
    return path


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if the block ends well."""
    path = check_writable(path).resolve()
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    with writing(path):
        draft.touch(exist_ok=False)
        try:
            mode = (path if path.exists() else draft).stat().st_mode
            yield draft
            draft.chmod(mode)  # some writers put a private file in the draft's place
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure names this file. The system's own error names a draft, or no file at all."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise OSError(f"cannot write {path}: {error}") from None


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", newline="\n")


def read_json(path: PathLike) -> Any:
    return _parsed(read_text(path, choice=False), str(path))


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise ValueError(f"{place}{line}, is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} is given twice")
    return found


def read_json_lines(path: PathLike) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after the words that name its place. Blank lines pass."""
    for number, line in enumerate(read_text(path, choice=False).split("\n"), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            record = _parsed(line, place)
            if not isinstance(record, dict):
                raise ValueError(f"{place}, must be a JSON object, got {type(record).__name__}")
            yield place, record


def bundled_folder(name: str) -> Path:
    """Where "notebooks" or "figures" is: in a clone, or inside the package that a wheel has."""
    package = Path(__file__).resolve().parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name
