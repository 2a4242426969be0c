"""When a lane records and replays. test_engine.py runs real graphs, on a GPU."""

from types import SimpleNamespace

import pytest
import torch

from workloads.evo2 import lanes


@pytest.fixture
def recorded(monkeypatch):
    """The length of the tokens of each graph that is recorded."""
    lengths = []

    def record(_lane, compute, tokens):
        lengths.append(len(tokens))
        result = torch.empty_like(tokens)
        launches = SimpleNamespace(replay=lambda: result.copy_(compute(tokens)))
        return lanes._Graph(launches, tokens, result)

    monkeypatch.setattr(lanes, "_stream", lambda _device, index: f"stream {index}")
    monkeypatch.setattr(lanes.Lane, "_record", record)
    return lengths


def new_lane(index=0):
    return lanes.Lane(torch.device("cuda"), index)


def negated(lane, lengths):
    """Each call gets new tokens, and no result is read before the last is in."""
    inputs = [torch.arange(length) + turn for turn, length in enumerate(lengths)]
    results = [lane.replay(torch.neg, tokens, len(tokens)) for tokens in inputs]
    return all(torch.equal(-tokens, result) for tokens, result in zip(inputs, results, strict=True))


def test_the_first_shapes_to_recur_get_graphs(recorded):
    assert negated(new_lane(), [99, *list(range(1, 21)) * 4])
    assert recorded == list(range(1, 17))


def test_a_stream_holds_the_graphs_of_one_lane_at_a_time(recorded):
    first, second, beside = new_lane(), new_lane(), new_lane(index=1)
    assert negated(first, [1, 1]) and negated(second, [2, 2]) and negated(beside, [3, 3])
    assert recorded == [1, 3]
    del first
    assert negated(second, [2])
    assert recorded == [1, 3, 2]
