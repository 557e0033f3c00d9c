import jax
import numpy as np
import onnxruntime
import polars as pl
import pytest

from nextbest import read_log
from nextbest.data.features import CellReader
from nextbest.policy.features import labels
from nextbest.policy.features.encoder import fit_encoder
from nextbest.policy.features.graph import ROWS, Graph, Session, buckets
from nextbest.rl.layers import Stem, shrinking

IDS = [f"id{n:03}" for n in range(400)]


@pytest.fixture(scope="module")
def fitted():
    """400 ids that each recur, of which 300 have a code of their own."""
    ids = IDS * 2
    table = pl.DataFrame(
        {
            "x": [None, 1.0, 2.0, 3.0] * 200,
            "who": ids,
            "seen": [[each] for each in ids],
            "liked": [[{"key": each, "value": 2.0}] for each in ids],
        }
    )
    log = read_log(table.with_columns(a=1, r=0), action="a", reward="r")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(labels, "MOST_EMBEDDED", 300)
        return fit_encoder(pl.concat(log.parts), log.features).for_log(800), log


def model(encoder, to_onnx=lambda graph, state: state):
    graph = Graph()
    return graph.model({"out": (to_onnx(graph, encoder.to_onnx(graph)), (ROWS, "width"))})


def encoded(fitted, **row):
    encoder, log = fitted
    cells = CellReader(log.features, log.spellings).read(row)
    return Session(model(encoder)).run(encoder.pack_row(cells))["out"][0]


def test_the_hash_is_murmur3():
    # Published test vectors: 0x248bfa47 and 0x2e4ff723.
    texts = ["hello", "The quick brown fox jumps over the lazy dog"]
    assert buckets(texts, 2**16).tolist() == [0xFA47, 0xF723]


def test_a_cell_becomes_codes_and_weights_that_fall_with_its_length(fitted):
    state = encoded(fitted, seen=["id003", "id000", "id001", "id002"], liked={"id005": -1})
    seen, liked = state[fitted[0].plain :].reshape(2, 2, 16)
    assert seen[:, :5].tolist() == [[1, 2, 3, 4, 0], [0.5, 0.5, 0.5, 0.5, 0]]
    assert liked[:, :2].tolist() == [[6, 0], [-0.5, 0]]


def test_an_empty_cell_pools_to_nothing(fitted):
    assert not encoded(fitted, seen=[], liked=None)[fitted[0].dense :].any()


def test_ids_past_the_limit_are_hashed(fitted):
    assert encoded(fitted, who="hello")[fitted[0].dense] == 301 + 0x248BFA47 % 300


@pytest.mark.parametrize("copies", [1, 700])
def test_rows_tables_and_plain_onnx_runtime_agree(fitted, copies):
    encoder, lists = fitted[0], [["id399", "é", "id001"], [], IDS[::-10]]
    who = ["new", "", "id007"]
    table = pl.DataFrame(
        {
            "x": [1.0, None, 2.0],
            "who": who,
            "seen": lists,
            "liked": [
                [{"key": key, "value": 1.0 * n} for n, key in enumerate(ids)] for ids in lists
            ],
        }
    )
    ids = np.array([[*ids, *[""] * (40 - len(ids))] for ids in lists], object)
    feed = {"x": table["x"].to_numpy(), "who": np.array(who, object), "seen": ids, "liked": ids}
    feed["liked.scores"] = np.tile(np.arange(40.0), (3, 1))
    (raw,) = onnxruntime.InferenceSession(model(encoder)).run(None, feed)
    np.testing.assert_array_equal(encoder.encode(pl.concat([table] * copies))[:3], raw)
    np.testing.assert_array_equal([encoded(fitted, **row) for row in table.to_dicts()], raw)
    assert encoder.encode(table.clear()).shape == (0, encoder.width)


def test_the_exported_stem_pools_as_the_trained_one_does(fitted):
    encoder, log = fitted
    random, rows = np.random.default_rng(0), pl.concat(log.parts).head(5)
    stem = jax.tree.map(lambda t: random.random(t.shape, np.float32), Stem(encoder.slots))
    served = Session(model(encoder, stem.to_onnx)).run(encoder.pack(rows))["out"]
    assert served.shape[1] == encoder.dense + 3 * 8
    np.testing.assert_allclose(served, jax.jit(Stem.__call__)(stem, encoder.encode(rows)), 1e-5)


def test_a_table_is_pulled_to_zero_in_units_of_its_gradient():
    slopes = jax.jit(jax.grad(lambda table: 10 * shrinking(table, 0.5)[0, 0]))
    assert slopes(np.array([[3.0], [4.0]]))[:, 0].tolist() == pytest.approx([10 + 3, 4])
