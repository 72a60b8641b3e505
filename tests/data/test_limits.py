import subprocess
import sys

import pytest

from corral.data import limits
from corral.errors import CorralError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only on Linux")

READ_UNDER_A_CAP = """
import resource, sys
from corral.data.files import read_table
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 100_000_000,) * 2)
read_table(sys.argv[1])
"""


@pytest.mark.parametrize("shape", [(10**9, 1), (1, 10**6), (10**7, 10**3)])
def test_a_table_past_the_limits_is_refused(shape):
    with pytest.raises(CorralError, match="A table may have"):
        limits.check_size(*shape)


@linux_only
def test_a_file_too_large_for_a_memory_cap_is_refused_before_it_is_loaded(tmp_path):
    (path := tmp_path / "large.csv").write_text("a,b,c,d,e\n" + "1,2,3,4,5\n" * 1_000_000)
    child = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, path], capture_output=True, text=True)
    assert "CorralError: A table of 1,000,000 rows" in child.stderr


@linux_only
def test_a_cgroup_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    (tmp_path / "own").write_text("0::/some/job\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    assert limits.available_memory() == 4000
