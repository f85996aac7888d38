"""The compressed formats, which are told by their first bytes and never by a file's name."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC_BYTES = 10
#: What the libraries raise for damaged data. For data that is cut short they raise `EOFError`.
DAMAGE = OSError, zlib.error, lzma.LZMAError, zstd.ZstdError

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "xz": lzma.open,
    "bzip2": bz2.open,
    "zstd": zstd.open,
}


def compression_of(head: bytes) -> str:
    """The format of data that starts so, or "" if it is plain."""
    match = _MAGIC.match(head)
    return (match and match.lastgroup) or ""


def decompressed(stream: Any, compression: str) -> BufferedIOBase:
    return _OPENERS[compression](stream) if compression else stream
