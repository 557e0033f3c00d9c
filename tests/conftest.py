import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.servers import postgres, s3, s3_endpoint  # noqa: F401 (fixtures)

# Tests and the commands that they start share compiled code, and NumPy keeps to one core.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/nextbest-tests-jax")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests spend longer compiling networks than running them, and these take a quarter off that.
HASTY = (
    "--xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false"
)
os.environ.setdefault("XLA_FLAGS", HASTY)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def public_data():
    """The folder of public logs beside the checkout."""
    if not DATA.is_dir():
        pytest.skip("the public logs in ../shared/data are absent")
    return DATA


@pytest.fixture
def installed(tmp_path):
    """Runs the command in a new process, in the test's folder."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "nextbest", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Like `installed`, but in this process, which is seconds quicker."""
    from nextbest.cli import main

    def run(*arguments, status=0):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["nextbest", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return subprocess.CompletedProcess(arguments, status, printed.out, printed.err)

    return run
