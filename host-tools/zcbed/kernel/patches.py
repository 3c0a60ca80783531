"""Reading `--patch` arguments: diffs, mails, directories and threads, as an ordered series."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.archive import names_a_mail, posted_series
from zcbed.kernel.mail import Mail, clean, read_mails
from zcbed.kernel.model import Progress
from zcbed.kernel.ordering import Patch, in_order, is_one_series, missing_numbers
from zcbed.kernel.shipped import find_series, shipped_series

MAX_BYTES = 64 << 20

_PATCH_NAME = re.compile(r"(?i).*\.(patch|diff|eml|mbox|mbx)(\.(gz|xz|bz2|txt))?")
_BACKUP_NAME = re.compile(r".*(~|#|\.(orig|rej|bak|old|off|disabled))")
_UNPACKERS: dict[bytes, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    b"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed),
    b"\xfd7zXZ": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
}


def read_series(arguments: Iterable[str], progress: Progress = lambda _: None) -> list[Patch]:
    """Return the patches in the order in which they apply, and name each diff left out."""
    note = functools.partial(_say_once, progress)
    try:
        series = [patch for argument in arguments for patch in _read_argument(argument, note)]
    except OSError as error:
        raise ZcbedError(f"cannot read the patch {error.filename}: {error.strerror}") from error
    if not is_one_series(series):
        return series
    if missing := missing_numbers(series):
        note(f"taking a part of a series: it lacks patch {missing[0]}/{series[0].total}")
    return sorted(series, key=lambda patch: patch.number or 0)


def load(file: Path) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    for magic, unpack in _UNPACKERS.items():
        if content.startswith(magic):
            try:
                content = unpack(io.BytesIO(content)).read(MAX_BYTES + 1)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise ZcbedError(f"{file} does not decompress: {error}") from error
    if len(content) > MAX_BYTES:
        raise ZcbedError(f"{file} is larger than {MAX_BYTES >> 20} MiB, the limit for a patch")
    if b"\0" in content:
        raise ZcbedError(f"{file} is not a patch: it is binary or UTF-16, not UTF-8 text")
    return clean(content)


@functools.cache
def _say_once(progress: Progress, text: str) -> None:
    """A verdict reads the same patches several times."""
    progress(text)


def _read_argument(argument: str, note: Progress) -> list[Patch]:
    series = find_series(argument)
    path = series or Path(argument).expanduser()
    if not argument or not os.path.exists(path):
        if names_a_mail(argument) and not _is_mistyped_file(argument):
            mails = [(Path(mail.id or "thread"), mail) for mail in posted_series(argument, note)]
            return in_order(f"the thread of {argument}", mails, note, whole=True)
        if re.fullmatch(r"[\w-]+", argument):
            raise unknown_name("patch file or shipped series", argument, shipped_series())
        raise ZcbedError(f"no such patch: {argument}")
    if _is_quilt_list(path):
        found = list(_read_quilt(path, note))
    elif not path.is_dir():
        found = _read_file(path, note)
    elif _is_quilt_list(path / "series"):
        found = list(_read_quilt(path / "series", note))
    else:
        found = in_order(str(path), list(_read_directory(path, note)), note, whole=True)
    *patches, last = found
    fragments = tuple(sorted(series.glob("*.config"))) if series else ()
    return [*patches, replace(last, fragments=fragments)]


def _is_mistyped_file(argument: str) -> bool:
    """b4 names the files that it saves after a message id."""
    return "://" not in argument and bool(_PATCH_NAME.fullmatch(argument))


def _read_file(file: Path, note: Progress) -> list[Patch]:
    mails = [(file, mail) for mail in read_mails(load(file))]
    return in_order(str(file), mails, note, whole=len(mails) > 1)


def _files(directory: Path) -> list[Path]:
    def natural(file: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.name)

    is_maildir = (directory / "cur").is_dir() and (directory / "new").is_dir()
    places = (directory, directory / "cur", directory / "new") if is_maildir else (directory,)
    files = (file for place in places for file in place.iterdir())
    return sorted((file for file in files if not file.name.startswith(".")), key=natural)


def _read_directory(directory: Path, note: Progress) -> Iterator[tuple[Path, Mail]]:
    for file in _files(directory):
        if _PATCH_NAME.fullmatch(file.name) and not file.is_dir():
            if not (mails := read_mails(load(file))):
                raise ZcbedError(f"{file} holds no patch: there is no unified diff in it")
        else:
            mails = _peek(file)
            if _BACKUP_NAME.fullmatch(file.name) or not all(mail.subject for mail in mails):
                if any(mail.diff for mail in mails):
                    note(f"leaving out {file}, whose name is not that of a patch")
                continue
        yield from ((file, mail) for mail in mails)


def _peek(file: Path) -> list[Mail]:
    """The mails in a file that may be anything."""
    with contextlib.suppress(ZcbedError):
        return read_mails(load(file)) if file.is_file() else []
    return []


def _is_quilt_list(file: Path) -> bool:
    return file.name == "series" and file.is_file() and not _peek(file)


def _read_quilt(listing: Path, note: Progress) -> Iterator[Patch]:
    """Its order stands, whatever the subjects say: they come from many series."""
    listed = set()
    for number, line in enumerate(os.fsdecode(load(listing)).split("\n"), start=1):
        if words := re.sub(r"(^|\s)#.*", "", line).split():
            file, options = listing.parent / words[0], tuple(words[1:])
            if not all(re.fullmatch(r"-p\d|-R", option) for option in options):
                raise ZcbedError(f"{listing}:{number}: only -pN and -R may follow a file's name")
            if not file.is_file():
                raise ZcbedError(f"{listing}:{number}: no such patch: {file}")
            listed.add(file)
            for patch in _read_file(file, note):
                yield replace(patch, number=None, total=None, options=options)
    if not listed:
        raise ZcbedError(f"{listing} holds no patch: it names none")
    for file in _files(listing.parent):
        if file not in listed and _PATCH_NAME.fullmatch(file.name):
            note(f"leaving out {file}, which {listing.name} does not list")
