"""Fitted Q iteration on CartPole, built from nextbest.Approximator. It prints its mean return."""

import gymnasium
import numpy as np

import nextbest

env = gymnasium.make("CartPole-v1")
env.action_space.seed(0)
q = nextbest.Approximator(inputs=4, outputs=2)


def play(choose, seed):
    state, _ = env.reset(seed=seed)
    while True:
        action = choose(state)
        following, _, fell, out_of_time, _ = env.step(action)
        yield state, action, following, fell
        if fell or out_of_time:
            return
        state = following


steps = [step for seed in range(400) for step in play(lambda _: env.action_space.sample(), seed)]
states, actions, following, fell = map(np.array, zip(*steps, strict=True))
spread = states.std(axis=0)  # networks learn best from numbers near 1

for _ in range(60):
    targets = np.where(fell, -1, 0.95 * q.predict(following / spread).max(axis=1))
    q.fit(states / spread, targets, actions, epochs=2)

episodes = [list(play(lambda state: q.predict(state / spread).argmax(), seed)) for seed in range(5)]
print(np.mean([len(episode) for episode in episodes]))
