import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.app.processes import ForkedPython, finish


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"), reason="needs PyTorch 2.10"
)
def test_every_task_runs_on_a_device_that_refuses_mixed_placement(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("cases.py"), *options]
    status, output = finish(ForkedPython(command, fork_workers=False))
    assert status == 0, output
