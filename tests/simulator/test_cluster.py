from dataclasses import replace

import pytest

from nestc.cluster import CPU_CLUSTER, Cluster, read_cluster
from nestc.figures import FiguresError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_changes_only_the_keys_that_it_states(tmp_path, encoding):
    path = tmp_path / "cluster.toml"
    path.write_bytes("workers = 16.0 # café\r\nskew = 0\r\n".encode(encoding))
    assert read_cluster(path) == Cluster(workers=16, skew=0)
    assert isinstance(read_cluster(path).workers, int)


def test_the_device_decides_the_other_defaults(tmp_path):
    path = tmp_path / "cluster.toml"
    path.write_text('launch_us = 7\ndevice = "cpu"')
    assert read_cluster(path) == replace(CPU_CLUSTER, launch_us=7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wokers = 2", "unknown key `wokers`\nhelp: did you mean `workers`?"),
        ("[network]\nlatency_us = 2", "unknown key `network`"),
        ("workers = 2.5", "`workers` must be a whole number from 1 to 1,000,000, not 2.5"),
        ("workers = true", "`workers` must be a whole number"),
        ('device = "cuda"', '`device` must be "accelerator" or "cpu", not "cuda"'),
        ("device = [1]", "`device` must be"),
        ("bus_gb_s = 0", "`bus_gb_s` must be a number from"),
        ("bus_gb_s = nan", "`bus_gb_s` must be a number from"),
        ("workers = inf", "`workers` must be a whole number"),
        ('latency_us = "5us"', '`latency_us` must be a number from 0 to 1e+12, not "5us"'),
        ("\nlatency_us = 5us", "latency_us = 5us"),
        ("skew = 1\nskew = 2", "skew = 2"),
    ],
)
def test_an_error_names_the_key(tmp_path, text, message):
    path = tmp_path / "cluster.toml"
    path.write_text(text)
    with pytest.raises(FiguresError) as refusal:
        read_cluster(path)
    assert message in str(refusal.value) and str(path) in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FiguresError, match=r"cannot read .*none\.toml"):
        read_cluster(tmp_path / "none.toml")


def test_a_character_that_looks_like_a_space_is_shown_for_what_it_is(tmp_path):
    (path := tmp_path / "cluster.toml").write_text("workers\u00a0= 4\n", encoding="utf-8")
    with pytest.raises(FiguresError, match=r"\| workers\\xa0= 4"):
        read_cluster(path)
