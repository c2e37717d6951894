import subprocess
import sys

import pytest

from tests.support import ROOT, program


def test_a_kill_or_a_full_disk_leaves_earlier_data_whole_and_a_rerun_completes(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = [program("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs -o size=96m trial "$0" && exec "$@"', disk]
    if subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user cannot mount a small file system in a namespace")
    assert (
        subprocess.run([*mounted, sys.executable, "-m", "tests.trials.disk_trial", disk, tmp_path], cwd=ROOT).returncode
        == 0
    )
