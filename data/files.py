"""A file's bytes and its text: checked, decompressed and decoded."""

import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from data import InputError
from data.read_log import ReadLog

MAX_FILE_BYTES = 2**31
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UNICODE_ENCODINGS = ["ascii", "utf_8", "utf_16"]


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[str, IO[bytes] | gzip.GzipFile]]:
    """Yield the suffix and the content of a file, or of the one file inside a .gz or .zip."""
    if not path.is_file():
        cause = "a directory, not a file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: no permission to read it")
    check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if suffix == ".gz":
                yield Path(path.stem).suffix.lower(), gzip.GzipFile(fileobj=file)
            elif suffix == ".zip":
                archive = zipfile.ZipFile(file)
                name = _get_only_member(path, archive)
                yield Path(name).suffix.lower(), archive.open(name)
            else:
                yield suffix, file
    # zipfile raises RuntimeError for a password and for an unsupported compression method.
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path}: cannot be unpacked ({error}). Unpack it yourself, or download it again."
        ) from error


def read_bytes(path: Path) -> tuple[str, bytes]:
    """Return the suffix and the decompressed bytes. A .gz does not record its real size."""
    content = io.BytesIO()
    with open_decompressed(path) as (suffix, file):
        while chunk := file.read(2**24):
            content.write(chunk)
            check_size(path, content.tell())
    return suffix, content.getvalue()


def read_text(path: Path, encoding: str | None = None, read_log: ReadLog | None = None) -> str:
    return decode_text(path, *read_bytes(path), encoding, read_log or ReadLog())


def decode_text(
    path: Path, suffix: str, content: bytes, encoding: str | None, read_log: ReadLog
) -> str:
    """Decode `content` as `encoding` (None: Unicode or cp1252), with `\\n` as the line ending."""
    if encoding is None:
        # JSON is Unicode by definition, and cp1252 would garble any UTF-8 character in a file.
        is_unicode = suffix in JSON_SUFFIXES or not content.decode(errors="ignore").isascii()
        allowed = UNICODE_ENCODINGS if is_unicode else [*UNICODE_ENCODINGS, "cp1252"]
        match = from_bytes(
            content, steps=40, threshold=0.05, cp_isolation=allowed, preemptive_behaviour=False
        ).best()
        encoding = match.encoding if match else "utf-8"  # whose error has the byte's position
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(
            f"--encoding {encoding}: no such encoding. Examples are cp1251, gbk and shift_jis."
        ) from error
    except UnicodeDecodeError as error:
        _refuse_binary(path, b"\0" in content)
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the byte 0x{content[error.start]:02x} is not {encoding} text. "
            "If only this character is damaged, type it again and save the file as UTF-8. If the "
            "whole file has another encoding, give --encoding (cp1252, cp1251, gbk, shift_jis...)."
        ) from error
    _refuse_binary(path, "\0" in text)
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    may_be_garbled = not (text.isascii() or encoding.lower().startswith("utf"))
    if may_be_garbled and (sample := re.search(r"[^\0-\x7f].{,30}", text)):
        read_log.add(f"{path}: read as {encoding}. If {sample[0]!r} is garbled, check --encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: its content is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB. "
            "Use a part of it."
        )


def _refuse_binary(path: Path, has_zero_byte: bool) -> None:
    if has_zero_byte:
        raise InputError(
            f"{path}: not a text file, since it has zero bytes in it. "
            "Save it as CSV, .xlsx or plain text, in UTF-8."
        )


def _get_only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not Path(name).name.startswith(".")]  # added by macOS
    if len(names) != 1:
        raise InputError(
            f"{path}: holds {len(names)} files {names[:5]}. Unpack it, and name the one to read."
        )
    check_size(path, archive.getinfo(names[0]).file_size)
    return names[0]
