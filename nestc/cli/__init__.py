"""The `nestc` command. Each subcommand imports what it needs only when it runs."""

from nestc.cli.app import main

__all__ = ["main"]
