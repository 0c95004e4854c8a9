import pytest

from studies import runner
from studies.lab import laboratory


@pytest.fixture(scope="session")
def lab_out(tmp_path_factory):
    """A directory whose reference model has had a short training."""
    out = tmp_path_factory.mktemp("studies")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(laboratory, "REFERENCE_STEPS", 30)
        patch.setattr(runner.torch, "set_num_threads", lambda count: None)
        assert runner.open_lab(out).reference.isfinite().all()
    return out


@pytest.fixture
def lab(lab_out):
    return runner.open_lab(lab_out)
