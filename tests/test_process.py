import os
import subprocess
import sys

import pytest

from nextbest.parallel import cpu_quota


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_containers_quota_counts_in_whole_cores(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


def test_the_command_settles_thread_pools_before_any_is_made_and_the_users_setting_wins():
    program = (
        "import os, sys, nextbest.cli as cli; cli.settle_environment();"
        "print(os.environ['OMP_WAIT_POLICY'], os.environ['OMP_NUM_THREADS'],"
        "{'numpy', 'polars', 'lightgbm', 'jax'} & set(sys.modules))"
    )
    given = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=given | {"OMP_NUM_THREADS": "7"}, text=True
    )
    assert printed == "passive 7 set()\n"


@pytest.mark.parametrize("own_code", [False, True])
def test_the_command_spares_lightgbm_its_imports_unless_a_users_code_runs(own_code):
    program = (
        "import sys; from nextbest import plugins; plugins.spared.update(('sklearn', 'pandas'));"
        + "plugins.import_own('json');" * own_code
        + "whole = plugins.import_sparing('lightgbm').compat.SKLEARN_INSTALLED;"
        "print(whole, 'sklearn' in sys.modules); import pandas"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"{own_code} {own_code}\n"
