import nextbest


def test_where_iteration_never_settles_one_step_of_improvement_balances_the_pole(
    public_data, tmp_path
):
    log = nextbest.read_log(
        public_data / "reagent" / "cartpole_discrete.jsonl.gz",
        episode="mdp_id",
        time="sequence_number",
        action="action",
        reward="reward",
        features="state_features*",
        available="possible_actions",
        max_steps=200,
    )
    policy = nextbest.train(log, tmp_path / "run", learner="lspi", holdout=0).policy
    played = nextbest.rollout(policy, "CartPole-v1", observation="0,1,2,3", episodes=3)
    assert played.mean_return > 200  # no logged episode lasted longer
