"""`nestc doctor`, and the device benchmark at toy size."""

import pytest

from nestc.cli import launch
from nestc_runtime.errors import NestError
from nestc_runtime.model.probes import _InTorch


def outcomes(result):
    return {check["name"]: check["ok"] for check in result.json["checks"]}


@pytest.mark.slow
def test_a_sound_machine_passes_every_check(nestc_here):
    pytest.importorskip("triton")
    result = nestc_here("doctor --device virtual --json")
    assert result.status == 0
    assert outcomes(result) == dict.fromkeys(["device", "collectives", "kernels", "training"], True)
    assert {"python", "torch", "triton"} <= result.json["versions"].keys()


def test_an_absent_device_fails_with_advice(nestc_here):
    result = nestc_here("doctor --device npu")
    assert result.status == 1
    assert "FAILED: device `npu` is not available" in result.out
    assert "install CANN" in " ".join(result.out.split())


def test_a_wrong_kernel_is_named(nestc_here, monkeypatch):
    monkeypatch.setattr(_InTorch, "pool", lambda self, flat, bags, out: out.zero_())
    result = nestc_here("doctor --device cpu --json")
    assert (result.status, result.json["ok"]) == (1, False)
    assert outcomes(result) == {"device": True, "collectives": True, "kernels": False}
    assert "`pool` differs from torch at width 16" in result.json["checks"][-1]["detail"]


def test_the_versions_are_shown_even_if_torch_cannot_start(nestc, monkeypatch):
    def fail(*_):
        raise NestError("rank 0 was killed by signal 11")

    monkeypatch.setattr(launch, "_settings", lambda ranks: {})
    monkeypatch.setattr(launch, "_outcome", fail)
    result = nestc("doctor")
    assert result.status == 1
    assert "numba" in result.out and "FAILED: rank 0 was killed by signal 11" in result.out
