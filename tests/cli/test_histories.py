from datetime import UTC, date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

LOG = """\
Time,note,user,item,liked
30,,ann,7,1
10,,ann,100,1
20,,bob,7.0,0
20,,ann,9,1
20,,ann,8,
5,,cy,3,1
1,,bob,9,true
"""
NEW_YEAR = 1_704_067_200


def written(name):
    return pq.read_table(f"out/{name}.parquet").to_pydict()


def by_user(name):
    return {user: rest for user, *rest in zip(*written(name).values(), strict=True)}


@pytest.fixture
def histories(nestc):
    def run(text, options=""):
        Path("log.csv").write_text(text)
        return nestc(f"histories log.csv -o out --min 2 {options}")

    return run


def test_the_last_event_of_each_user_is_held_out(histories):
    result = histories(LOG, "--max 3 --json")
    assert result.json == {"users": 2, "items": 5, "events": 6, "users_left_out": 1, "warnings": []}
    assert written("items") == {"id": [0, 1, 2, 3, 4], "item": ["3", "7", "8", "9", "100"]}
    assert by_user("test") == {"ann": [[3, 2, 1], [20, 20, 30]], "bob": [[3, 1], [1, 20]]}
    assert by_user("train") == {"ann": [[4, 3, 2], [10, 20, 20]], "bob": [[3], [1]]}


def test_only_flagged_rows_are_kept_and_earlier_files_are_replaced(histories):
    histories(LOG)
    assert "`rows = 4`" in histories(LOG, "--only liked").out
    assert by_user("test") == {"ann": [[3, 2, 1], [10, 20, 30]]}


@pytest.mark.parametrize(
    ("later", "earlier", "options", "gap"),
    [
        ("2024-01-02", "2024-01-01", "", 86_400),
        ("2024-01-01 00:00:00.75", "2024-01-01T00:00:00.25", "", 0),
        ("2024-01-01T00:30:00Z", "2024-01-01T08:00:00+08:00", "", 1800),
        ("2024-01-01 00:01:00 UTC", "2024/01/01 00:00", "", 60),
        ("02/01/2024", "01/01/2024", "--time-format %d/%m/%Y", 86_400),
        ("20240201", "20240101", "--time-format %Y%m%d", 31 * 86_400),
        (f"{NEW_YEAR}.5", f"{NEW_YEAR}.0", "", 0),
    ],
)
def test_spellings_of_time(histories, later, earlier, options, gap):
    histories(f"user,item,time\n1,0,{later}\n1,1,{earlier}\n", options)
    assert by_user("test") == {"1": [[1, 0], [NEW_YEAR, NEW_YEAR + gap]]}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([date(2024, 1, 2), date(2024, 1, 1)], [NEW_YEAR, NEW_YEAR + 86_400]),
        ([datetime(2024, 1, 1, 0, 0, n, tzinfo=UTC) for n in (9, 0)], [NEW_YEAR, NEW_YEAR + 9]),
        ([NEW_YEAR * 10**9 + n for n in (1, 0)], [NEW_YEAR * 10**9 + n for n in (0, 1)]),
    ],
)
def test_parquet_times(nestc, times, expected):
    pq.write_table(pa.table({"u": [1, 1], "i": [0, 1], "t": times}), "log.parquet")
    nestc("histories log.parquet -o out --min 2 --user u --item i --time t")
    assert by_user("test") == {"1": [[1, 0], expected]}


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ("1,1,01/02/2024", "", "log.csv:2: column 3 (`time`): `01/02/2024` is not a date"),
        ("1,1,2024-01-01", "--time-format %d/%m", "does not fit the time format"),
        ("1,1,5\n1,2,", "", "log.csv:3: column 3 (`time`): the value is missing"),
        ("1,1,5\n1,2,NaN", "", "log.csv:3: column 3 (`time`): the value is missing"),
        ("1,1,5\n1,2,2024-01-01", "", "`2024-01-01` is not a number"),
        ("1,1,1.65E+12", "", "has lost its last digits"),
        ("1,1,5\n1,,6", "", "log.csv:3: column 2 (`item`): the value is missing"),
        ("1,1,5\nNULL,1,6", "", "log.csv:3: column 1 (`user`): `NULL` marks a missing value"),
        ("1,1,5", "", "no user has 2 events"),
        ("", "", "there are no rows"),
        ("1,1,5", "--item items", "there is no column `items`; the nearest is `item`"),
        ("1,1,5", "--item USER", "must name different columns"),
    ],
)
def test_a_bad_log_is_refused_and_nothing_is_written(histories, rows, options, cause):
    result = histories(f"user,item,time\n{rows}\n", options)
    assert result.status == 1 and cause in result.err
    assert not Path("out").exists()


def test_files_of_dates_and_of_numbers_are_not_mixed(histories, nestc):
    Path("log2.csv").write_text("user,item,time\nann,1,2024-01-01\n")
    histories(LOG)
    assert "mixes dates and numbers" in nestc("histories log*.csv -o out").err


def test_a_user_s_own_file_is_not_replaced(histories):
    Path("out").mkdir()
    pq.write_table(pa.table({"mine": [1]}), "out/test.parquet")
    assert "choose another folder" in histories(LOG).err
    assert written("test") == {"mine": [1]} and not Path("out/train.parquet").exists()
