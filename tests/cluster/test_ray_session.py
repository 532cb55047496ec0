import subprocess
import sys


def test_limit_on_a_file_s_size_is_named_before_ray_times_out():
    program = (
        "import resource\n"
        "from sweepfleet.orchestrator.cluster.ray_session import connected\n"
        "from sweepfleet.orchestrator.fleet.settings import ClusterSettings\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, 10**8))\n"
        "with connected(ClusterSettings()): pass"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "`ulimit -f` limits files to 100 MB. Raise that limit" in ended.stderr.splitlines()[-1]
