import pytest

from converter import runtime

from . import programs


@pytest.fixture
def load(device, tmp_path):
    """Saves a program, and loads it with the runtime that needs no torch."""
    if device.type == "cuda":
        pytest.importorskip("pycuda.driver")
    return lambda program, **options: runtime.load(programs.save(program, tmp_path / "saved"), **options)
