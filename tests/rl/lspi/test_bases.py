import numpy as np
import pytest
from scipy import sparse

from nextbest import InputError
from nextbest.lspi import Custom, OneHot, Polynomial, Radial, Tiles
from nextbest.policy.features.graph import ROWS, Graph, Session
from nextbest.rl.lspi.basis import Joined, Lookup

KNOWN = np.array([[0.0, 1], [0.5, 1], [0.5, 3], [2, 2]])
CODES = np.array([False, True])


def test_one_hot_over_two_columns():
    assert OneHot(2, 3)([[1, 0], [0, 2]]).toarray().tolist() == [
        [0, 0, 0, 1, 0, 0],
        [0, 0, 1, 0, 0, 0],
    ]


def test_polynomial_maps_each_column_and_holds_it_within_bounds():
    features = Polynomial([0, 10], [4, 20], degree=2)([[3, 11], [100, 15]])
    np.testing.assert_allclose(features, [[1, 0.5, -0.8, 0.25, -0.4, 0.64], [1, 1, 0, 1, 0, 0]])


def test_radial_is_a_constant_and_gaussians():
    basis = Radial([0, 0], [2, 4], count=2, width=[1, 2])
    np.testing.assert_allclose(basis([[0, 4]]), np.exp([[0, -2, 0, -4, -2]]))


def test_tiles_are_shifted_grids():
    # Tiles are 2 wide. The first grid has a border at 2, and the second at 1.
    features = Tiles(0, 3, count=2, tilings=2)([-5, 0.5, 1.5, 2.5, 3]).toarray()
    assert features.tolist() == [[1, 0, 1, 0]] * 2 + [[1, 0, 0, 1]] + [[0, 1, 0, 1]] * 2


def test_lookup_takes_the_nearest_number_but_only_the_same_code():
    basis = Lookup(KNOWN, CODES)
    own = basis.cells(KNOWN)
    assert sorted(own) == [1, 2, 3, 4]
    assert basis.cells(np.array([[0.4, 3], [9, 2], [0, 3], [0, 0]])).tolist() == [*own[2:], 0, 0]


@pytest.mark.parametrize(
    "basis",
    [
        Polynomial([0, 1], [2, 3], degree=3),
        Radial([0, 1], [2, 3], count=[3, 2]),
        Tiles([0, 1], [2, 3], count=[4, 3], tilings=4),
        Lookup(KNOWN, CODES),
        Joined([(Radial(0, 2), [0]), (Lookup(KNOWN[:, 1:], CODES[1:]), [1])]),
    ],
)
@pytest.mark.parametrize("rows", [0, 1, 33])
def test_the_export_gives_the_same_values(basis, rows):
    random, graph = np.random.default_rng(0), Graph()
    states = np.stack([random.uniform(-1, 3, rows), random.integers(5, size=rows)], axis=1)
    weights = random.normal(size=(3, basis.size))
    values = basis.to_onnx(graph, graph.input("states", np.float64, (ROWS, 2)), weights)
    session = Session(graph.model({"values": (graph.cast(values, np.float32), (ROWS, 3))}))
    found = session.run({"states": states})["values"]
    np.testing.assert_allclose(found, basis(states) @ weights.T, rtol=1e-6)
    np.testing.assert_allclose(basis(states) @ basis.one(), 1)


def test_a_custom_function_may_give_any_sparse_matrix():
    basis = Custom(lambda states: sparse.coo_matrix(np.eye(3, dtype=int)[states]), 3)
    assert (basis(np.array([2, 0])) @ [1.0, 2, 3]).tolist() == [3, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Tiles([0] * 12, 1, count=10), "8,000,000,000,000 features would take .* GB"),
        (lambda: Radial([0] * 1000, 1), r"1\.3e\+477 features would take"),
        (lambda: Polynomial([0] * 100, 1, degree=5), "96,560,646 features would take"),
        (lambda: OneHot(10**6, 10**6), "1,000,000,000,000 features"),
        (lambda: Tiles(1, 1), "each low must be below its high"),
        (lambda: Tiles([0, 0], [1, np.inf]), "high holds inf"),
        (lambda: Radial([0, 0], 1, count=[2, 2, 2]), "one for each of the columns"),
        (lambda: Radial(0, 1, width=0), "must be above 0"),
        (lambda: Polynomial([0, 0], 1)([1, 2, 3]), "takes rows of 2"),
        (lambda: Custom(lambda state: [1, 2], 2)([5]), "one row of features for each"),
        (lambda: Custom(lambda state: [[np.nan]], 1)([5]), "basis function holds nan"),
    ],
)
def test_a_bad_basis_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
