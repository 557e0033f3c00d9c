"""The guide's commands, on the first rows of its log."""

import re
import shlex
from pathlib import Path

import polars as pl

GUIDE = Path(__file__).parents[2] / "docs" / "limits.md"


def test_from_hillstrom_to_a_mailing_list(public_data, tmp_path, command):
    log = pl.read_csv(public_data / "hillstrom" / "hillstrom.csv.gz", infer_schema=False)
    log.head(5000).write_csv(tmp_path / "hillstrom.csv")
    for block in re.findall(r"^```shell\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE):
        command(*shlex.split(block.replace("\\\n", ""))[1:])
    for name, mailed in (("list.csv", 1500), ("half.csv", 2500)):
        assert (pl.read_csv(tmp_path / name)["action"] != "No E-Mail").sum() == mailed
