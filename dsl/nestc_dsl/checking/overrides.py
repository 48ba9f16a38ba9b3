"""The command line's `--set KEY=VALUE`, which replaces a constant or a setting."""

from collections.abc import Collection, Mapping

from nestc_dsl.errors import ProgramError, nearest
from nestc_dsl.parsing.files import source_of
from nestc_dsl.parsing.parser import parse_expression
from nestc_dsl.parsing.syntax import Expression
from nestc_dsl.settings import BLOCKS
from nestc_dsl.source import Span


class Overrides:
    """A bare key names a constant if there is one; `train.batch` always names the setting."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = {key.strip(): str(text) for key, text in texts.items()}
        self._unused = dict(self.texts)

    def take(self, key: str) -> Expression | None:
        if key not in self._unused:
            return None
        source = source_of("--set", f"{key}={self._unused.pop(key)}")
        return parse_expression(source, len(key) + 1)

    def take_block(self, block: str) -> dict[str, Expression]:
        found = {}
        for name in BLOCKS[block]:
            for key in (name, f"{block}.{name}"):
                if value := self.take(key):
                    found[name] = value
        return found

    def check_all_taken(self, constants: Collection[str]) -> None:
        for key, text in self._unused.items():
            known = [*constants, *(name for names in BLOCKS.values() for name in names)]
            span = Span(source_of("--set", f"{key}={text}"), 0, len(key))
            raise ProgramError(
                f"no constant or setting is named `{key}`", span, nearest(key, known)
            )
