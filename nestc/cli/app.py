"""Puts the commands together, and turns however one ends into a message and an exit status."""

import gc
import signal
import sys
from typing import Annotated, Protocol, runtime_checkable

import typer

from nestc.cli.compile import compile_
from nestc.cli.doctor import doctor
from nestc.cli.export import export
from nestc.cli.histories import histories
from nestc.cli.inspect import inspect
from nestc.cli.launch import Signalled, stopping_on
from nestc.cli.output import show_error, showing_warnings
from nestc.cli.predict import evaluate, predict
from nestc.cli.prove import prove
from nestc.cli.serve import serve
from nestc.cli.simulate import simulate
from nestc.cli.train import train
from nestc.cli.tune import tune
from nestc.cli.viz import viz
from nestc_runtime.core.slurm import adopt_srun_variables
from nestc_runtime.errors import NestError

FAILED, WRONG_USAGE = 1, 2

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command("compile")(compile_)
app.command("prove")(prove)
app.command("train")(train)
app.command("eval")(evaluate)
app.command("predict")(predict)
app.command("serve")(serve)
app.command("export")(export)
app.command("inspect")(inspect)
app.command("histories")(histories)
app.command("viz")(viz)
app.command("simulate")(simulate)
app.command("tune")(tune)
app.command("doctor")(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"nestc {version('nestc')}")
        raise typer.Exit


@app.callback()
def _nestc(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile, prove and run pipelined training of sharded recommendation models."""


@runtime_checkable
class _UsageError(Protocol):
    """click's, which some versions of typer hold in a private copy."""

    def format_message(self) -> str: ...


def main() -> int:
    """The whole of the process."""
    # Importing the compiler makes many objects and little garbage, so collecting is wasted time.
    gc.set_threshold(1_000_000)
    try:
        return run(sys.argv[1:])
    finally:
        gc.freeze()


def run(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    adopt_srun_variables()
    with showing_warnings():
        try:
            with stopping_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                command = typer.main.get_command(app)
                return int(command.main(arguments, "nestc", standalone_mode=False) or 0)
        except (NestError, Signalled) as error:
            show_error(f"error: {error}", as_json)
            return FAILED
        except Exception as error:
            return _explain(error, arguments, as_json)


def _explain(error: Exception, arguments: list[str], as_json: bool) -> int:
    if isinstance(error, _UsageError):
        known = [
            word for word in arguments[:1] if word in {c.name for c in app.registered_commands}
        ]
        advice = f"help: see `{' '.join(['nestc', *known])} --help`"
        show_error(f"error: {error.format_message()}\n{advice}", as_json)
        return WRONG_USAGE
    from nestc_dsl import ProgramError

    if isinstance(error, ProgramError):
        show_error(str(error), as_json)
        return FAILED
    from nestc.prover import Refuted

    if isinstance(error, Refuted):
        show_error(str(error), as_json, error.to_json())
        return FAILED
    show_error(f"error: a fault in nestc itself: {type(error).__name__}: {error}", as_json)
    raise error
