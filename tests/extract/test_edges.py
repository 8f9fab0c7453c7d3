"""A model as a graph of edges, against plain transformers."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from midstream.extract import extract, load_model
from midstream.extract.engine import edges
from midstream.extract.engine.edges import Circuits, Couple
from midstream.extract.engine.editor import Editor
from midstream.extract.engine.variants import Measure, Variant
from midstream.schemas import InputError
from midstream.schemas.graphs import Graph
from midstream.system import memory
from midstream.system.errors import ModelError
from support import models
from support.cases import usually
from support.graphs import PARTS, PlainGraph

PAIRS = [([5, 6, 7, 8, 9, 10], [5, 6, 20, 8, 21, 10]), ([5, 6, 30], [5, 6, 31]), ([9, 8, 7, 6], [4, 8, 7, 6])]
ANSWER = [40, 41]
LOGPROB = Measure(lambda output: output.scores[0], "logprob")
COUPLES = [Couple(Variant(np.int32(a), answers=[[ANSWER]], measure=LOGPROB), np.int32(b)) for a, b in PAIRS]


def ignore(amount):
    pass


def logprob(logits):
    """Of the answer, after a prompt and the answer's first token."""
    return logits[-2:].log_softmax(-1)[[0, 1], ANSWER].sum()


def continued(pair):
    return [[*each, ANSWER[0]] for each in pair]


@contextmanager
def circuits_of(model, folder, of_nodes=False):
    loaded = load_model(model, tokenizer=models.tokenizer())
    run = extract(loaded, prompts=["1 + 2"], out=folder / "s", predict=False).run()
    with Editor(run, model=loaded) as editor:
        yield Circuits(editor, of_nodes, COUPLES, 0)


def names(graph):
    return [(graph.sources[one], graph.destinations[other]) for one, other in zip(*graph.edges, strict=True)]


def test_gpt2_has_the_benchmarks_number_of_edges():
    assert Graph(12, 12).size == len(Graph(12, 12).edges[0]) == 32_491


@pytest.mark.parametrize("family", usually(["gptj", "bloom", "mixtral", "starcoder2"], models.CONFIGS))
def test_with_all_edges_the_model_is_itself_and_with_none_the_corrupted_run(family, tmp_path):
    model = models.load(models.save(tmp_path / "m", family)).requires_grad_(False)
    expected = [[logprob(model(torch.tensor([ids])).logits[0]) for ids in continued(pair)] for pair in PAIRS]
    with circuits_of(model, tmp_path) as circuits:
        every = np.ones(circuits.graph.size, bool)
        values, divergences = circuits.outputs(COUPLES, [every, ~every], ignore)
    np.testing.assert_allclose(values, expected, atol=2e-4)
    np.testing.assert_allclose(divergences[:, 0], 0, atol=1e-5)


@pytest.mark.parametrize("family", PARTS)
def test_a_circuit_equals_one_that_is_run_a_head_at_a_time(family, tmp_path):
    plain = PlainGraph(family)
    with circuits_of(plain.model, tmp_path) as circuits:
        every = names(circuits.graph)
        mask = np.random.default_rng(0).random(len(every)) < 0.3
        mask[circuits.graph.spans[2]] = False  # a stage that is passed over
        found = circuits.outputs(COUPLES, [circuits.simplified(mask)], ignore)[:, 0, 0]
    kept = dict(zip(every, mask.tolist(), strict=True))
    logits = plain.circuit(*continued(PAIRS[0]), lambda *edge: kept[edge])
    model = plain.model(torch.tensor([PAIRS[0][0]])).logits[0, -1].log_softmax(-1)
    divergence = (model.exp() * (model - logits[-2].log_softmax(-1))).sum()
    np.testing.assert_allclose(found, [logprob(logits), divergence], atol=2e-4)


def test_one_edges_effect_equals_a_hook_that_is_written_by_hand(tmp_path):
    """0.2 → 2.1:q."""
    model, (clean, corrupted) = models.build().requires_grad_(False), continued(PAIRS[0])
    first, third = model.model.layers[0], model.model.layers[2]
    z = [torch.tensor(models.plain_inside(model, ids)["z", 0]) for ids in (clean, corrupted)]
    change = (z[1] - z[0])[:, 16:24] @ first.self_attn.o_proj.weight[:, 16:24].T
    stream = model(torch.tensor([clean]), output_hidden_states=True).hidden_states[2]

    def query(module, _, output):
        output[..., 8:16] = third.input_layernorm(stream + change) @ module.weight[8:16].T

    with third.self_attn.q_proj.register_forward_hook(query):
        expected = logprob(model(torch.tensor([clean])).logits[0])
    with circuits_of(model, tmp_path) as circuits:
        masks = [
            np.array([edge != cut for edge in names(circuits.graph)]) for cut in (("0.2", "2.1:q"), None)
        ]
        cut, whole = circuits.outputs(COUPLES, masks, ignore)[0, 0]
    assert abs(cut - whole) > 1e-3
    assert cut == pytest.approx(float(expected), abs=2e-5)


@pytest.mark.parametrize(("family", "shares"), [*((each, [1]) for each in PARTS), ("llama", [0, 0.4])])
def test_each_pairs_scores_equal_autograds(family, shares, tmp_path):
    plain = PlainGraph(family)
    with circuits_of(plain.model, tmp_path) as circuits:
        found, every = circuits.scores(COUPLES, np.array([1, 0, 0]), shares, ignore), names(circuits.graph)
    expected = plain.scores(*continued(PAIRS[0]), logprob, shares)
    assert set(every) == set(expected)
    np.testing.assert_allclose(found[1], [expected[edge] for edge in every], atol=3e-4, rtol=1e-3)


def test_scores_are_the_same_in_plain_batches_and_of_a_node_the_sum_of_its_edges(tmp_path):
    model, lines = models.build(), np.arange(3)
    with circuits_of(model, tmp_path) as circuits:
        packed, sources = circuits.scores(COUPLES, lines, [0.2], ignore), circuits.graph.edges[0]
        circuits.batcher.packs = False
        np.testing.assert_allclose(circuits.scores(COUPLES, lines, [0.2], ignore), packed, atol=1e-4)
    with circuits_of(model, tmp_path, of_nodes=True) as circuits:
        of_nodes = circuits.scores(COUPLES, lines, [0.2], ignore)
    np.testing.assert_allclose(of_nodes, [np.bincount(sources, each) for each in packed], atol=1e-4)


@pytest.mark.parametrize(("family", "of_nodes"), [("llama", False), ("gpt_neox", False), ("llama", True)])
def test_a_masks_gradient_equals_autograds(family, of_nodes, tmp_path):
    plain = PlainGraph(family)
    with circuits_of(plain.model, tmp_path, of_nodes) as circuits:
        graph, weights = circuits.graph, np.random.default_rng(0).random(circuits.graph.size, np.float32)
        found = circuits.slopes(COUPLES[:1], weights)
    leaf = torch.tensor(weights, requires_grad=True)
    units = dict(zip(graph.sources if of_nodes else names(graph), leaf, strict=True))
    logits = plain.circuit(*PAIRS[0], lambda *edge: units[edge[0] if of_nodes else edge])
    model = plain.run(PAIRS[0][0])[0][-1].softmax(-1)
    (-model * logits[-1].log_softmax(-1)).sum().backward()
    np.testing.assert_allclose(found, leaf.grad, atol=1e-4)


def test_a_model_whose_parts_do_not_add_up_is_refused_by_name(tmp_path):
    model = models.build()
    attention = model.model.layers[1].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj, torch.nn.Tanh())
    with (
        pytest.raises(ModelError, match=r"this llama model.*run apart"),
        circuits_of(model, tmp_path),
    ):
        pass


def test_a_graph_with_no_room_is_refused_before_any_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(edges, "bytes_per_token", lambda *_: 2**30)
    monkeypatch.setattr(memory, "free_memory", lambda: 2**31)
    monkeypatch.setattr(edges, "_checked_wiring", None)
    with (
        pytest.raises(InputError, match=r"262 edges, on prompts of up to 7 tokens.*nodes=True"),
        circuits_of(models.build(), tmp_path),
    ):
        pass


def test_an_edge_is_connected_if_it_lies_on_a_path_from_the_embedding_to_the_logits():
    graph = Graph(2, 2)
    path = [("embed", "0.1:k"), ("0.1", "mlp1"), ("mlp1", "logits")]
    idle = [("0.0", "mlp1"), ("0.1", "1.0:v"), ("1.1", "logits")]
    connected = graph.connected(np.array([edge in path + idle for edge in names(graph)]))
    assert [edge for edge, own in zip(names(graph), connected, strict=True) if own] == path
