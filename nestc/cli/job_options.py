"""The options of the commands that start ranks."""

from pathlib import Path
from typing import Annotated

from typer import Option

DATA_HELP = "Parquet or delimited text: a file, a folder or a quoted glob."
Ranks = Annotated[
    int | None, Option(metavar="N", min=1, help="Processes on this machine; one if left out.")
]
Device = Annotated[str, Option(metavar="D", help="The device of the generated Trainer.")]
Trained = Annotated[
    Path, Option("--checkpoint", metavar="DIR", help="From `nestc train`, or `Trainer.save`.")
]
