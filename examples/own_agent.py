"""An agent built from nextbest.Approximator: fitted Q iteration on a frozen lake."""

import gymnasium
import numpy as np

import nextbest

lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
lake.action_space.seed(0)
squares = np.eye(16)  # a state is the square that the agent stands on
q = nextbest.Approximator(inputs=16, outputs=4, hidden=[32], learning_rate=0.01, half_life=500)


def play(choose):
    here, _ = lake.reset()
    while True:
        action = choose(squares[here])
        there, reward, ended, cut_off, _ = lake.step(action)
        yield squares[here], action, reward, squares[there], ended
        if ended or cut_off:
            return
        here = there


steps = [step for _ in range(1000) for step in play(lambda _: lake.action_space.sample())]
states, actions, rewards, following, ended = map(np.array, zip(*steps, strict=True))

for _ in range(20):
    targets = rewards + 0.9 * ~ended * q.predict(following).max(axis=1)
    q.fit(states, targets, actions, epochs=2)

walk = list(play(lambda state: int(q.predict(state).argmax())))
earned, expected = walk[-1][2], q.predict(squares[0]).max()
print(f"{len(walk)} steps earn {earned:.0f}; the start is worth {expected:.2f}")
