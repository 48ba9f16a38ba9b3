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
    columns = (written(name)[column] for column in ("user", "history", "times"))
    return {user: rest for user, *rest in zip(*columns, strict=True)}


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
    assert "`rows = 5`" in histories(LOG, "--only liked").out
    assert by_user("test") == {"ann": [[4, 3, 1], [10, 20, 30]]}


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
        ("nan,1,5", "", "`nan` marks a missing value"),
        ("None,1,5", "", "`None` marks a missing value"),
        ("1,1,01:00PM", "--time-format %H:%M%p", "`%H` ignores `%p`"),
        ("1,1,01:00", "--time-format %I:%M", "`%I` needs `%p`"),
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


def items_by_user():
    names = written("items")["item"]
    return {user: [names[n] for n in history] for user, (history, _) in by_user("test").items()}


def test_a_folder_s_ids_stay_and_new_items_get_new_ones(histories):
    histories("1,20,1\n1,30,2\n")
    result = histories("1,20,1\n1,30,2\n2,10,3\n2,30.0,4\n", "--json")
    assert written("items") == {"id": [0, 1, 2], "item": ["20", "30", "10"]}
    assert written("test")["history"] == [[0, 1], [2, 1]] and result.json["items"] == 3
    histories("3,5,1\n3,10,2\n")
    assert written("items")["item"] == ["20", "30", "10", "5"]
    assert written("test")["history"] == [[3, 2]]


def test_float_items_are_written_in_digits_and_keep_the_ids_that_they_had(nestc):
    Path("out").mkdir()
    earlier = pa.table({"id": [0, 1], "item": ["2.0345678901e+10", "7"]})
    pq.write_table(
        earlier.replace_schema_metadata({"writer": "nestc histories"}), "out/items.parquet"
    )
    log = {"user": [1, 1], "item": [20345678901.0, 30345678901.0], "time": [1, 2]}
    pq.write_table(pa.table(log), "log.parquet")
    nestc("histories log.parquet -o out --min 2")
    assert written("items")["item"] == ["20345678901", "7", "30345678901"]
    assert written("test")["history"] == [[0, 2]]


def test_seen_is_the_whole_list(histories):
    result = histories("".join(f"1,{n},{n}\n" for n in range(62)))
    assert written("test")["seen"] == [list(range(62))] and "ids(max = 62)" in result.out
    assert written("test")["history"] == [list(range(12, 62))]


def test_a_log_with_no_header_needs_numbers(histories):
    log = "1 30 3 300\n1 10 5 100\n1 20 1 200\n"
    result = histories(log, "--user user --item item --time timestamp --only rating")
    assert result.status == 1 and "--user 1 --item 2 --time 4" in result.err
    assert histories(log, "--user 1 --item 2 --time 4 --only 3 --json").json["warnings"] == []
    assert items_by_user() == {"1": ["10", "20", "30"]}
    histories(log, "--user 1 --item 2 --time none")
    assert items_by_user() == {"1": ["30", "10", "20"]}
    assert "taken to be `user`, `item`, `at`" in histories("1 2 3\n1 3 4\n", "--time at").err


def test_quotes_as_text(histories):
    log = 'user\titem\ttime\n1\ta\t1\n1\t"til dawn\t2\n\n1\tb\t3\n1\tmix 12"\t4\n'
    assert "log.csv:3: a quote opens" in histories(log).err
    histories(log, "--quote none")
    assert items_by_user() == {"1": ["a", '"til dawn', "b", 'mix 12"']}


@pytest.mark.parametrize(
    ("later", "earlier", "options"),
    [
        ("2024-01-01T00:00:00.000000900", "2024-01-01T00:00:00.000000100", ""),
        ("2024-01-01T00:00:00.000000900Z", "2024-01-01T01:00:00.000000100+01:00", ""),
        (f"{NEW_YEAR}.000000101", f"{NEW_YEAR}.000000100", ""),
        ("01:00PM", "11:00AM", "--time-format %I:%M%p"),
    ],
)
def test_times_that_are_close_or_easily_confused_are_in_order(histories, later, earlier, options):
    histories(f"user,item,time\n1,b,{later}\n1,a,{earlier}\n", options)
    assert items_by_user() == {"1": ["a", "b"]}


def test_parquet_times_keep_their_nanoseconds_or_are_refused(nestc):
    def run(times):
        pq.write_table(pa.table({"user": [1, 1], "item": ["b", "a"], "time": times}), "log.parquet")
        return nestc("histories log.parquet -o out --min 2")

    run(pa.array([NEW_YEAR * 10**9 + n for n in (900, 100)], pa.timestamp("ns")))
    assert items_by_user() == {"1": ["a", "b"]}
    result = run(pa.array([NEW_YEAR + 9.0, NEW_YEAR + 0.0], pa.float32()))
    assert result.status == 1 and "row 1, column 3 (`time`)" in result.err


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            f"1,a,{NEW_YEAR + 1}\n1,b,{NEW_YEAR}000",
            "seem to mix seconds, such as 1704067201, with mil",
        ),
        ("1,9.78031E+12,1\n1,b,2", "log.csv:2: column 2 (`item`): `9.78031E+12` has lost its last"),
    ],
)
def test_a_doubtful_log_is_read_with_a_warning(histories, rows, cause):
    result = histories(f"user,item,time\n{rows}\n", "--json")
    assert result.status == 0 and cause in result.err and cause in result.json["warnings"][0]


def test_a_counter_may_span_any_range(histories):
    assert not histories("".join(f"1,{n},{4**n}\n" for n in range(30))).err
