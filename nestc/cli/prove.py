from pathlib import Path
from typing import Annotated

import typer

from nestc.cli.options import AsJson, Settings, overrides
from nestc.cli.output import show

File = Annotated[Path, typer.Argument(metavar="FILE", help="A .nest program or a .plan file.")]


def prove(file: File, settings: Settings = None, as_json: AsJson = False) -> None:
    """Prove that a schedule trains exactly as a plain loop does, or show how it does not."""
    from nestc.compiler import prove_file

    proof = prove_file(file, overrides(settings))
    show(str(proof), proof.to_json(), as_json)
