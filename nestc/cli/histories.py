from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nestc.cli.options import AsJson
from nestc.cli.output import count, show

Log = Annotated[
    str,
    Argument(metavar="LOG", help="Parquet or delimited text: a file, a folder or a quoted glob."),
]
Folder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where the files go.")]
User = Annotated[str, Option(metavar="COLUMN", help="Who: any text or number.")]
Item = Annotated[str, Option(metavar="COLUMN", help="What: any text or number.")]
Time = Annotated[str, Option(metavar="COLUMN", help="When: a number in any unit, or a date.")]
TimeFormat = Annotated[
    str | None, Option(metavar="FORMAT", help="For dates that are not ISO 8601, as for strptime.")
]
Only = Annotated[
    str | None, Option(metavar="COLUMN", help="Leave out the rows where this is 0, false or empty.")
]
Shortest = Annotated[
    int, Option("--min", metavar="N", min=2, help="Leave out users with fewer events.")
]
Longest = Annotated[int, Option("--max", metavar="N", min=2, help="Keep each list's last N.")]


def histories(
    log: Log,
    output: Folder,
    user: User = "user",
    item: Item = "item",
    time: Time = "time",
    time_format: TimeFormat = None,
    only: Only = None,
    shortest: Shortest = 5,
    longest: Longest = 50,
    as_json: AsJson = False,
) -> None:
    """Turn an interaction log into leave-one-out history files."""
    from nestc_runtime.data.histories import write_histories
    from nestc_runtime.data.log import LogColumns, read_log

    events = read_log(log, LogColumns(user, item, time, time_format, only))
    summary = write_histories(events, output, shortest, longest)
    lines = [
        f"wrote train.parquet, test.parquet and items.parquet in {output}",
        f"  {count(summary.users, 'user')} with {count(summary.events, 'event')}; "
        f"{summary.users_left_out:,} more had fewer than {shortest}",
        f"  {count(summary.items, 'item')}, so their table needs `rows = {summary.items}`",
    ]
    show("\n".join(lines), asdict(summary), as_json)
