import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from nextbest import InputError
from nextbest.rl.live.environment import columns_of, opened
from tests.rl.live.toys import Scripted


def test_nested_observations_become_named_columns():
    space = spaces.Dict(
        stock=spaces.Box(0, 9, (2,)),
        hand=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(1)]),
        dice=spaces.MultiDiscrete([6, 6]),
    )
    columns, read = columns_of(space)
    values = read({"stock": [1.5, 2], "hand": (3, [1]), "dice": [4, 5]})
    assert {c.name: (value, c.label) for c, value in zip(columns, values, strict=True)} == {
        "stock_0": (1.5, False),
        "stock_1": (2, False),
        "hand_0": (3, True),
        "hand_1": (1, False),
        "dice_0": (4, True),
        "dice_1": (5, True),
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("CartPol-v1", 'Did you mean "CartPole-v1"'),
        ("CartPole-v9", 'Did you mean "CartPole-v'),
        ("", "is not an environment|could not be made"),
        ("absent_module:Env-v0", "No module named 'absent_module'"),
        (42, "not one gymnasium.Env"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (gymnasium.Env(), "observation_space"),
        (Scripted(spaces.Text(5)), "These work: Box, Discrete"),
        (Scripted(spaces.Box(0, 255, (96, 96, 3))), "limit is 4,096"),
        (Scripted(spaces.Discrete(10**9)), "1,000,000,000 values, and the limit"),
        (Scripted(actions=spaces.MultiDiscrete([2, 2])), "These work: Discrete, and a Box"),
        (Scripted(actions=spaces.Box(-np.inf, np.inf)), "finite bounds"),
    ],
)
def test_what_cannot_be_played_is_refused(source, message):
    with pytest.raises(InputError, match=message), opened(source):
        pass


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"seen": [0, np.nan]}, 'nan for the observation "x1"'),
        ({"seen": [0, 0, 0]}, "3 numbers for 2 columns"),
        ({"reward": np.float32("inf")}, "the reward inf"),
        ({"reward": None}, "TypeError"),
        ({"action_mask": [0, 0]}, "allows nothing"),
        ({"action_mask": [1, 1, 1]}, "for 2 actions"),
        ({"observations": spaces.Discrete(2), "seen": 2}, "outside its space"),
    ],
)
def test_unusable_answers_are_named(answer, message):
    with opened(Scripted(**answer)) as environment, pytest.raises(InputError, match=message):
        environment.step(0)


def test_a_limit_is_a_cut_off():
    with opened(Scripted(), max_steps=2) as environment:
        environment.reset(0)
        assert [environment.step(0)[2:] for _ in range(2)] == [(False, False), (False, True)]


@pytest.mark.parametrize("name", ["my_shop:Shop-v0", "my_shop:Corridor", "nextbest/Chain4-v0"])
def test_own_and_built_in_environments_are_found(tmp_path, monkeypatch, name):
    (tmp_path / "my_shop.py").write_text(
        "import gymnasium\nfrom tests.rl.live.toys import Corridor\n"
        "gymnasium.register('Shop-v0', Corridor)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with opened(name) as environment:
        assert [column.label for column in environment.columns] == [True]
