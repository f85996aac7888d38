"""Exactly-once word count on text that nothing was tuned to, beside Spark and Bytewax."""

import pydoc_data.topics
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases.wordcount import fastest_peers, race_to_count, with_transactions
from benchmarks.corpus import Corpus
from benchmarks.frame import Bench, Function, Result, case

# Two bytes a letter in UTF-8 for half of the alphabet, and three for the rest.
_NON_LATIN = str.maketrans("abcdefghijklmnopqrstuvwxyz", "бвгджзиклмнпфあいうえおかきくけこ山川日")


def _prose() -> str:
    return "\n".join(pydoc_data.topics.topics.values())


def _source_code() -> str:
    """The standard library's own modules."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(path.read_text("utf-8", errors="replace") for path in paths)


def _non_latin() -> str:
    paths = sorted(Corpus.zipf(2_000_000).folder.iterdir())
    return "".join(path.read_text() for path in paths).translate(_NON_LATIN)


def _one_word() -> str:
    return "hot hot hot hot hot hot hot hot hot hot\n" * 100_000


@dataclass(frozen=True)
class Text:
    what: str
    make: Callable[[], str]
    #: Spark is spared its slower split by pattern where single spaces part the words.
    any_space: bool = False


_TEXTS = {
    "prose": Text("Prose", _prose, any_space=True),
    "source_code": Text("Source code", _source_code, any_space=True),
    "non_latin": Text("Non-Latin text", _non_latin),
    "one_word": Text("One hot key", _one_word),
}


def _race(
    bench: Bench, what: str, corpus: Corpus, ours: Function, *, any_space: bool = False
) -> Iterator[Result]:
    peers = fastest_peers(corpus, any_space=any_space)
    rates = race_to_count(bench, corpus, {"raystorm": ours, **peers}, rivals=peers)
    return rates.beside(peers, what, at_least=2)


@case
def texts(bench: Bench) -> Iterator[Result]:
    """Prose, source code, non-Latin text and one hot key."""
    words = bench.size(quick=30_000_000, full=60_000_000)
    for name, text in _TEXTS.items():
        corpus = Corpus.of(name, text.make, words)
        ours = Function(with_transactions, corpus.folder, "batch")
        yield from _race(bench, text.what, corpus, ours, any_space=text.any_space)


@case
def many_tasks(bench: Bench) -> Iterator[Result]:
    """Word count on 16 tasks, however few the cores. The peers keep their best settings."""
    corpus = Corpus.zipf(20_000_000).repeated(bench.size(quick=2, full=10))
    ours = Function(with_transactions, corpus.folder, "batch", parallelism=16)
    return _race(bench, "16 tasks", corpus, ours)
