"""A stand-in for triton-ascend whose lowering fails. tests/codegen/kernels has the real one."""

import signal
from subprocess import CalledProcessError
from types import SimpleNamespace

import pytest

from nestc_runtime.core.ascend import LOWERING_ATTEMPTS, retry_crashed_lowering
from nestc_runtime.devices.virtual import interpreter
from nestc_runtime.model.package import LoadedPackage
from tests.support import reference
from tests.support.ranks import build

backends = pytest.importorskip("triton.backends").backends

CRASH = -signal.SIGSEGV


@pytest.fixture
def lower(monkeypatch):
    """Lowers a kernel, after a package has loaded. Each attempt uses up one of the failures."""

    def run_program(failures, metadata):
        if failures:
            raise CalledProcessError(failures.pop(0), "triton-adapter-opt")
        return "lowered"

    class Compiler:
        def add_stages(self, stages, options):
            stages["ttadapter"] = run_program

    interpreter.switch_on()
    monkeypatch.setitem(backends, "ascend", SimpleNamespace(compiler=Compiler))
    retry_crashed_lowering.cache_clear()
    LoadedPackage.of(build(reference.program()), "triton")
    stages = {}
    Compiler().add_stages(stages, None)
    return lambda failures: stages["ttadapter"](failures, {})


def test_a_kernel_is_lowered_again_after_a_crash(lower):
    assert lower([CRASH, -signal.SIGABRT]) == "lowered"


def test_a_kernel_that_always_crashes_is_an_error(lower):
    failures = [CRASH] * (LOWERING_ATTEMPTS + 1)
    with pytest.raises(CalledProcessError, match="SIGSEGV"):
        lower(failures)
    assert failures == [CRASH]


def test_a_refused_kernel_is_not_tried_again(lower):
    with pytest.raises(CalledProcessError, match="exit status 1"):
        lower([1])
