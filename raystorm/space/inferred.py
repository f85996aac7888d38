"""The fields that sources inferred from their input, kept so that every run reads it alike."""

from raystorm.data.schema import Schema
from raystorm.space import schemas
from raystorm.space.errors import SpaceError
from raystorm.space.records import Put
from raystorm.space.space import Space
from raystorm.space.state_layout import schemas_bucket
from raystorm.space.transaction_log import TopologyRecords


class InferredSchemas:
    def __init__(self, space: Space, topology: str) -> None:
        self._space, self._topology, self._bucket = space, topology, schemas_bucket(topology)

    def other_than(self, source: str, inferred: Schema) -> Schema | None:
        """The fields by which the source has begun to read, if they are not these."""
        if not self._space.exists():
            return None
        records = self._space.records
        [text] = records.get(self._bucket, [f"{source}/fields"])
        if text is None or text.decode() == schemas.to_text(inferred):
            return None
        has_begun = TopologyRecords(records, self._topology).progress().begun().get(source)
        return schemas.from_text(text.decode()) if has_begun else None

    def store(self, source: str, inferred: Schema) -> None:
        if earlier := self.other_than(source, inferred):
            raise self.refusal(source, earlier, f"its files now suggest {inferred}")
        text = schemas.to_text(inferred).encode()
        self._space.records.write([Put(self._bucket, f"{source}/fields", text)])

    def refusal(self, source: str, earlier: Schema, problem: str) -> SpaceError:
        return SpaceError(
            f"source {source!r} of topology {self._topology!r} first inferred the fields "
            f"{earlier}, and {problem}\nDeclare the fields that you want with emits=; it then "
            "goes on from where it was."
        )
