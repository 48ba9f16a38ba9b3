"""The options of the commands that start ranks."""

from pathlib import Path
from typing import Annotated

from typer import Option

DATA_HELP = "Parquet, delimited text or JSON Lines: a file, a folder, a quoted glob or a URL."
Ranks = Annotated[
    int | None, Option(metavar="N", min=1, help="Processes on this machine; one if left out.")
]
Device = Annotated[str, Option(metavar="D", help="The device of the generated Trainer.")]
Trained = Annotated[
    Path, Option("--checkpoint", metavar="DIR", help="From `nestc train`, or `Trainer.save`.")
]
