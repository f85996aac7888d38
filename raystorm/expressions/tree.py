"""The tree of an expression. It is plain data, which anything can build and any task can get."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Column:
    name: str

    def __str__(self) -> str:
        return f"col({self.name!r})"


@dataclass(frozen=True)
class Literal:
    value: Any

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Call:
    #: Its name in the table of functions.
    function: str
    arguments: tuple["Tree", ...]
    #: What is the same for every row, such as a pattern.
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        operands = [f"({each})" if _is_operator(each) else str(each) for each in self.arguments]
        if _is_operator(self):
            return f" {self.function} ".join(operands) if operands[1:] else f"~{operands[0]}"
        if self.function == "when":
            return "when({}).then({}).otherwise({})".format(*self.arguments)
        options = (each.__name__ if isinstance(each, type) else repr(each) for each in self._given)
        return (
            f"{operands[0]}.{self.function}({', '.join([*map(str, self.arguments[1:]), *options])})"
        )

    @property
    def _given(self) -> list[Any]:
        return [each for each in self.options.values() if not isinstance(each, bool | None)]


Tree = Column | Literal | Call


def _is_operator(tree: Tree) -> bool:
    return isinstance(tree, Call) and not tree.function[0].isalpha()
