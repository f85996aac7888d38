"""Turns text of any encoding into UTF-8, which is all that the readers of lines handle."""

import codecs
import re
from dataclasses import dataclass

from raystorm.errors import DefinitionError, InputError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_EVERY_OTHER_BYTE_ZERO = re.compile(rb"(\0[^\0]){4}|([^\0]\0){4}")
_ERRORS = "strict", "replace", "ignore", "backslashreplace"
#: An error handler whose output is invalid UTF-8, so that the bad line fails and not its chunk.
_DEFER = "raystorm.defer"
codecs.register_error(_DEFER, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    errors: str = "strict"

    @classmethod
    def of(cls, name: str, errors: str) -> "Encoding":
        try:
            "".encode(name)
        except (LookupError, ValueError):
            raise DefinitionError(f"{name!r} is not a known text encoding") from None
        if errors not in _ERRORS:
            raise DefinitionError(f"errors is one of {', '.join(_ERRORS)}, not {errors!r}")
        name = codecs.lookup(name).name
        return cls(_WITHOUT_MARK.get(name, name), errors)

    @property
    def is_utf8(self) -> bool:
        return self.name == "utf-8"

    def for_input(self, head: bytes) -> "Encoding":
        """The encoding of an input that starts so."""
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return Encoding(name, self.errors)
        # UTF-16 is also valid UTF-8, so it would be misread with no error.
        if self.is_utf8 and _EVERY_OTHER_BYTE_ZERO.match(head):
            order = "le" if head[0] else "be"
            raise InputError(f"it looks like utf-16-{order}, not utf-8; name its encoding")
        return self

    def repaired(self, data: bytes) -> bytes:
        """UTF-8 with `errors` applied to it. If that is strict, whoever parses it must check it."""
        return data if self.errors == "strict" else data.decode(errors=self.errors).encode()

    def refusal(self, data: bytes, error: UnicodeDecodeError, offset: int) -> InputError:
        """For bad UTF-8 in `data`, which was found at `offset`."""
        place = f"byte {offset + error.start:,}"
        found = f"0x{data[error.start]:02x} at {place}"
        return InputError(self.problem(found if self.is_utf8 else f"the text at decoded {place}"))

    def problem(self, what: str) -> str:
        return f'{what} is not valid {self.name}; name its encoding, or pass errors="replace"'


class Transcoder:
    """Takes the chunks of one input in order. A byte-order mark becomes that of UTF-8."""

    def __init__(self, encoding: Encoding) -> None:
        errors = _DEFER if encoding.errors == "strict" else encoding.errors
        self._decoder = codecs.getincrementaldecoder(encoding.name)(errors)

    def to_utf8(self, chunk: bytes, *, final: bool) -> bytes:
        return self._decoder.decode(chunk, final).encode(errors="surrogatepass")


def tells_encoding(head: bytes) -> bool:
    """Whether enough of an input has come to know if it has a byte-order mark."""
    return len(head) >= max(map(len, _MARKS)) or b"\n" in head


def mark_length(head: bytes) -> int:
    return next((len(mark) for mark in _MARKS if head.startswith(mark)), 0)
