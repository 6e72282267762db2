"""Each release, taken from git, stores data and trains, and this checkout goes on from there."""

import subprocess
import sys

import pytest

from scripts.check_upgrade import RELEASES
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", RELEASES)
def test_its_stores_are_reused_and_its_workdirs_resume_to_the_same_scores(release):
    command = [sys.executable, "-m", "scripts.check_upgrade", release]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("resumes to the same scores") == len(RELEASES[release])
