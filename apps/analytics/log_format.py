"""Finds the page views in lines of an nginx or Apache access log, in the combined format."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .store import LONGEST_FIELD, views_batch

_QUOTED = r'(?:[^"\\]|\\.)*'
# Apache's vhost_combined puts the site first, and nginx's stock format adds a field at the end.
_LINE = (
    r"^\s*(?:(?P<site>[\w.-]+):\d+ )?(?P<ip>\S+) \S+ .*? \[(?P<time>[^\]]+)\] "
    rf'"(?P<request>{_QUOTED})" (?P<status>\d{{3}}) \S+ '
    rf'"(?P<referrer>{_QUOTED})" "(?P<agent>{_QUOTED})"'
)
_PAGE = r"^GET (?:https?://[^/ ]+)?(?P<path>/[^ ?#]*)"
_ASSET = (
    r"(?i)\.(?:css|[cm]?js|map|json|xml|txt|rss|atom|webmanifest|wasm|png|jpe?g|gif|svg|webp|avif"
    r"|ico|bmp|woff2?|[ot]tf|eot|mp[34]|m4[as]|m3u8|webm|og[gv]|wav|zip|gz)$|^/\.well-known/"
)
_REFERRER = r"^(?P<scheme>[\w+.-]+://)(?:[^/?#]*@)?(?P<host>[^/?#:]*)(?P<rest>[^?#]*)"
_LONGEST_CHARACTERS = LONGEST_FIELD // 4


class Parsed(NamedTuple):
    views: pa.RecordBatch
    #: Requests for assets, those that failed or were redirected, and all but GETs.
    skipped: int
    unreadable: int


def parse(lines: pa.Array, *, now: float, secret: bytes, sites: Sequence[str] = ()) -> Parsed:
    """A referrer on one of the `sites` is no referrer."""
    lines = lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))
    fields = pa.RecordBatch.from_struct_array(pc.extract_regex(lines, _LINE).drop_null())
    times = pc.strptime(fields["time"], "%d/%b/%Y:%H:%M:%S %z", "s", error_is_null=True)
    readable = len(times) - times.null_count
    pages = pc.struct_field(pc.extract_regex(fields["request"], _PAGE), "path")
    was_shown = pc.match_substring_regex(fields["status"], "^(?:2|304)")
    is_page = pc.and_(was_shown, pc.invert(pc.match_substring_regex(pages, _ASSET)))
    is_view = pc.and_(is_page, times.is_valid())
    fields = fields.filter(is_view)
    seconds = times.filter(is_view).cast(pa.int64()).cast(pa.float64())
    columns = {
        "page": _cut(pages.filter(is_view)),
        "referral": _cut(_referrers(fields, sites)),
        "sessionId": _visitors(fields, secret),
        "ip": _cut(fields["ip"]),
        "received": pc.min_element_wise(seconds, now),
    }
    return Parsed(views_batch(columns), readable - len(fields), len(lines) - readable)


def _cut(texts: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(texts, 0, _LONGEST_CHARACTERS)


def _referrers(fields: pa.RecordBatch, sites: Sequence[str]) -> pa.Array:
    """Without passwords and queries, which may be secret."""
    scheme, host, rest = pc.extract_regex(fields["referrer"], _REFERRER).flatten()
    own = _bare(pa.concat_arrays([pa.array(sites, pa.string()), fields["site"].unique()]))
    urls = pc.binary_join_element_wise(scheme, host, rest, "")
    return pc.if_else(pc.is_in(_bare(host), own), pa.scalar(None, pa.string()), urls)


def _bare(hosts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(hosts), r"^www\.", "")


def _visitors(fields: pa.RecordBatch, secret: bytes) -> pa.Array:
    """An id for each address and browser, from which neither can be read."""
    pairs = pc.binary_join_element_wise(fields["ip"], fields["agent"], " ").dictionary_encode()
    ids = [
        hashlib.blake2s(pair, key=secret, digest_size=8).hexdigest()
        for pair in pairs.dictionary.cast(pa.binary()).to_pylist()
    ]
    return pa.array(ids, pa.string()).take(pairs.indices)
