"""The options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypedDict

import typer

ProgramFile = Annotated[Path, typer.Argument(metavar="FILE", help="A .nest program.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a const, train or schedule setting. Repeatable."
    ),
]
PlanFile = Annotated[
    Path | None,
    typer.Option("--plan", metavar="PLAN", help="Use this plan, once proved, as the schedule."),
]
ClusterFile = Annotated[
    Path | None,
    typer.Option("--cluster", metavar="TOML", help="The machines, if not the default ones."),
]
JobClusterFile = Annotated[
    Path | None,
    typer.Option("--cluster", metavar="TOML", help="The machines' speeds and links, to plan for."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Make standard output one JSON object.")]
DATA_HELP = "Parquet, delimited text or JSON Lines: a file, a folder, a quoted glob or a URL."
Ranks = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Processes on this machine; one if left out.")
]
Device = Annotated[str, typer.Option(metavar="D", help="The device of the generated Trainer.")]
Trained = Annotated[
    Path, typer.Option("--checkpoint", metavar="DIR", help="From `nestc train`, or `Trainer.save`.")
]


class _YesOrNo(StrEnum):
    YES = "yes"
    NO = "no"


class _Quoting(StrEnum):
    DOUBLE = "double"
    NONE = "none"


Header = Annotated[
    _YesOrNo | None, typer.Option(help="Whether text files have a header, if that is not evident.")
]
Quote = Annotated[
    _Quoting | None, typer.Option(help="`none` reads the quotes in text files as text.")
]


class TextOptions(TypedDict):
    header: bool | None
    quotes: bool


def text_options(header: Header, quote: Quote) -> TextOptions:
    """As the keywords of a task that reads files."""
    has_header = None if header is None else header == _YesOrNo.YES
    return {"header": has_header, "quotes": quote != _Quoting.NONE}


def overrides(settings: list[str] | None) -> dict[str, str]:
    """The last value given for each key."""
    found = {}
    for setting in settings or ():
        key, equals, value = map(str.strip, setting.partition("="))
        if not (key and equals):
            raise typer.BadParameter(f"`{setting}` is not KEY=VALUE", param_hint="'--set'")
        found[key] = value
    return found
