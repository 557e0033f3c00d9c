import json


def test_from_a_simulated_chain_to_a_verdict_and_a_rollout(command, tmp_path):
    told = command("simulate", "chain", "--episodes", 300, "--out", "chain.csv").stderr
    flags = told.split("Read them with:")[1].split()
    command("train", "chain.csv", *flags, "--learner", "lspi", "--gamma", 0.9, "--out", "run")
    assert "position = 20" in (tmp_path / "run/metrics.jsonl").read_text()
    played = command("rollout", "run", "nextbest/Chain-v0", "--episodes", 5, "--json")
    assert json.loads(played.stdout)["mean_return"] > 70  # of 100 steps; a random walk gets 10
