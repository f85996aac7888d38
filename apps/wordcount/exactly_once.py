"""Word count on Trident: each word is counted once, whatever dies, and the counts are on disk."""

import raystorm as rs
from raystorm import trident

from .splitting import WORDS, Code, split

STATE = "counts"


def build(lines: rs.Source, *, code: Code = "batch", parallelism: int = 1) -> trident.Topology:
    """Keeps the state `counts`. The function `words` sums the counts of a sentence's words."""
    topology = trident.Topology("wordcount", parallelism=parallelism)
    read = topology.stream(lines, name="lines")
    words = read.select(word=WORDS, step_name="split") if code == "batch" else read.flat_map(split)
    counts = words.group_by("word").persistent_aggregate(STATE, count=trident.Count())
    (
        topology.drpc("words", sentence=str)
        .select(word=rs.col("sentence").str.split().explode(), step_name="split_sentence")
        .state_query(counts, "word")
        .aggregate(total=trident.Sum("count"))
    )
    return topology
