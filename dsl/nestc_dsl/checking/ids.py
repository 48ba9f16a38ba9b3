"""What the declarations say of ids: which values they take, and which can be compared."""

from collections.abc import Mapping, Sequence

from nestc_dsl.errors import ProgramError
from nestc_dsl.program import Ids, Index, Input, Node
from nestc_dsl.source import Span


class IdSources:
    """The program's inputs, and the ids that are derived from them."""

    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self.inputs = dict(inputs)
        self._counts: dict[str, int] = {}  # of derived ids

    def derive(self, op: str, sources: Sequence[Node], count: int, span: Span) -> Ids:
        """Declares ids below `count`, under a name that no input can have, and that lasts."""
        named = (
            x.type.ids.input if isinstance(x.type, Index) else x.options["name"] for x in sources
        )
        name = f"{op}({', '.join(map(str, named))})"
        while name in self.inputs:
            name += "'"
        self.inputs[name], self._counts[name] = Input(name, "id", 1, None, None, span), count
        return Ids(name)

    def check_fit(self, index: Index, count: int, room: str, span: Span) -> None:
        """Refuses ids that are declared to reach `count`."""
        declared = self.inputs[index.ids.input]
        if (derived := self._counts.get(declared.name, 0)) > count:
            op = declared.name.partition("(")[0]
            raise ProgramError(f"`{op}` gives ids from 0 to {derived - 1}, but {room}", span)
        if declared.hash is not None:
            if declared.hash > count:
                cause = f"`{declared.name}` is hashed into {declared.hash} ids, but {room}"
                raise ProgramError(cause, span, f"use `hash = {count}`")
        elif declared.missing is not None and not 0 <= declared.missing < count:
            cause = f"`{declared.name}` has `missing = {declared.missing}`, but {room}"
            raise ProgramError(cause, span, f"ids run from 0 to {count - 1}")

    def check_same_hash(self, compared: Sequence[Node], span: Span) -> None:
        ids = [self.inputs[x.type.ids.input] for x in compared if isinstance(x.type, Index)]
        hashed = [declared for declared in ids if declared.hash]
        if hashed and [declared.hash for declared in ids] != [hashed[0].hash] * 2:
            cause = f"`{hashed[0].name}` is hashed, so it can equal only an id with the same `hash`"
            raise ProgramError(cause, span, "to compare its own values, declare it with no `hash`")
