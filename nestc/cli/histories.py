from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nestc.cli.options import AsJson, Header, Quote, text_options
from nestc.cli.output import count, show, show_note
from nestc_runtime.data.paths import local_files

Log = Annotated[
    str,
    Argument(metavar="LOG", help="A data file, a folder, a quoted glob or a URL."),
]
Folder = Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where the files go.")]
User = Annotated[str, Option(metavar="COLUMN", help="Who. A column is a name, or a number from 1.")]
Item = Annotated[str, Option(metavar="COLUMN", help="What: any text or number.")]
Time = Annotated[
    str, Option(metavar="COLUMN", help="When: a number or a date. `none` keeps the log's order.")
]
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
    header: Header = None,
    quote: Quote = None,
    as_json: AsJson = False,
) -> None:
    """Turn an interaction log into leave-one-out history files."""
    from nestc_runtime.data.histories import write_histories
    from nestc_runtime.data.log import LogColumns, read_log

    local_files(log, show_note)
    columns = LogColumns(user, item, None if time == "none" else time, time_format, only)
    events = read_log(log, columns, **text_options(header, quote))
    summary = write_histories(events, output, shortest, longest)
    lines = [
        f"wrote train.parquet, test.parquet and items.parquet in {output}",
        f"  {count(summary.users, 'user')} with {count(summary.events, 'event')}; "
        f"{summary.users_left_out:,} more had fewer than {shortest}",
        f"  {count(summary.items, 'item')}, so their table needs `rows = {summary.items}`",
        f"  the longest `seen` list needs `ids(max = {summary.most_seen})`",
    ]
    fields = {key: value for key, value in asdict(summary).items() if key != "most_seen"}
    show("\n".join(lines), fields, as_json)
