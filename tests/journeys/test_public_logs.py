"""Public logs go from file to verdict with flags alone."""

import json

import polars as pl


def test_a_two_stage_trial(command, public_data, tmp_path):
    patients = pl.read_csv(public_data / "codiacs/codiacs.csv").with_row_index("patient")
    first = patients.select("patient", stage=1, treatment="A1", outcome=0.0)
    second = patients.select(
        "patient",
        stage=2,
        treatment="A2",
        outcome=pl.col("Y").cast(float),
        before="A1",
        response="O2",
    )
    pl.concat([first, second], how="diagonal").write_csv(tmp_path / "stages.csv")
    flags = [
        "--episode",
        "patient",
        "--time",
        "stage",
        "--action",
        "treatment",
        "--reward",
        "outcome",
    ]
    found = json.loads(command("train", "stages.csv", *flags, "--out", "run", "--json").stdout)
    assert (found["episodes"], found["propensities"]) == (81, "estimated")
    assert found["verdict"] == "unclear"  # 81 patients cannot tell
