"""What a score may and may not depend on."""

import gc
import itertools
import random
import weakref

import pytest
import torch

from benchmarks.engine.weights import permuted
from tests.engine.support import DEMO, ENGINES, ODD, ONE_OF_EACH, bases, needs_gpu, scores, site
from workloads.errors import JobError
from workloads.evo2.architecture import Architecture, shipped
from workloads.evo2.interface import Site
from workloads.evo2.loading import build_model, load_model
from workloads.evo2.seeded import SeededTensors

WIDE = shipped("evo2_7b") | ONE_OF_EACH


def mixed_site(prefix, suffix):
    """A reference, a deletion, an SNV, an insertion and two changed bases."""
    after = bases(suffix + 3, seed=8)
    alleles = (b"A" + after, b"A" + after[3:], b"C" + after, b"AGG" + after, b"TN" + after[1:])
    return Site(bases(prefix, seed=7), tuple(allele[:suffix] for allele in alleles))


@pytest.mark.parametrize(("device", "precision"), ENGINES)
def test_bits_do_not_depend_on_order_or_company(device, precision):
    options, half = (DEMO, 900) if device == "cpu" else (WIDE, 4096)
    sites = [site(half, half, 3), site(half, half - 9, 1, seed=2), site(77, half, 2, seed=4)]
    sites += [mixed_site(half, half), site(half, 150, 2, seed=6)]
    together = scores(load_model(options, 1, precision, device), sites)

    alone = list(enumerate(Site(prefix, (each,)) for prefix, many in sites for each in many))
    random.Random(0).shuffle(alone)
    found = scores(load_model(options, 1, precision, device), [each for _, each in alone])
    assert found == [together[index] for index, _ in alone]
    assert len(set(together)) == len(together)


@pytest.mark.parametrize(("device", "precision"), ENGINES)
@pytest.mark.parametrize(("prefix", "chunk"), [(200, 1024), (0, 1024), (3, 50)])
def test_shared_rows_are_those_of_an_unbroken_pass(device, precision, prefix, chunk):
    """Row by row, as a mean would hide one wrong row at the edge of a variant's reach."""
    model, windows = load_model(DEMO, 1, precision, device), mixed_site(prefix, 900)
    network, (first, *rest) = model.network, map(model._tokens, (windows.prefix, *windows.suffixes))
    network.operations.chunk = chunk

    def rows(chunks):
        return torch.cat([network.settled(each) for each in chunks])

    _, *branches = network.run(2, first, rest, tails=(0, 1, 0, 3, 4))
    for branch, suffix in zip(branches, rest, strict=True):
        (unbroken,) = network.run(2, torch.cat([first, suffix]))
        worst = (rows(branch) - rows(unbroken)[prefix:]).abs().max()
        assert worst < (5e-4 if precision == "fast" else 2e-6)


@pytest.mark.parametrize("windows", [1, 4])
def test_snvs_share_most_rows_of_the_first_two_blocks(monkeypatch, windows):
    """A window alone goes the same way, or on a GPU its bits could depend on its company."""
    model, rows = load_model(DEMO, 1, "fast", "cpu"), []
    mlp = model.network.operations.mlp

    def counting(stream, *rest):
        rows.append(len(stream))
        return mlp(stream, *rest)

    monkeypatch.setattr(model.network.operations, "mlp", counting)
    scores(model, [site(1000, 1000, alternates=windows - 1)])
    assert sum(rows) == 2 * (2 * 1000 + windows * 139) + 2 * (1 + windows) * 1000


@needs_gpu
@pytest.mark.parametrize("precision", ["fast", "precise"])
def test_replayed_graphs_give_the_same_bits(monkeypatch, precision):
    """More shapes than a lane keeps graphs for, in any order, and each time with new bases."""
    model, replayed = load_model(WIDE, 1, precision, "cuda"), []
    shapes = [(500, 500, 3), (500, 500, 1), (0, 77, 1), (300, 900, 2), (9, 1, 1)]
    shapes += [(prefix, 130, 1) for prefix in range(1, 15)]
    sites = [site(*shape, seed=seed) for seed, shape in enumerate(shapes * 8)]
    sites += [mixed_site(300, 900), site(300, 900, 4)] * 8
    random.Random(0).shuffle(sites)
    expected = [score for each in sites for score in scores(model, [each])]

    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda at: replayed.append(replay(at)))
    assert scores(model, sites) == expected
    assert len(replayed) > len(sites) / 2


def test_many_alternates_go_in_groups_with_the_same_bits(monkeypatch):
    model, sites = load_model(DEMO, 1, "fast", "cpu"), [site(50, 40, alternates=7)]
    expected = scores(model, sites)
    monkeypatch.setattr("workloads.evo2.engine.suffixes_at_once", lambda _: 3)
    assert scores(model, sites) == expected


@pytest.mark.parametrize(("device", "precision"), ENGINES)
def test_cuts_and_chunks_do_not_change_a_score(device, precision):
    model, chance = load_model(ODD, 1, precision, device), random.Random(0)
    tolerance = 2e-4 if precision == "fast" else 1e-6
    for length in (2, 3, 130, 600):
        sequence = bases(length, length)
        model.network.operations.chunk = 1024
        whole = model.score_long(sequence)
        for chunk in (1024, 129, 50):
            model.network.operations.chunk = chunk
            cut = chance.randrange(1, length)
            found = scores(model, [Site(sequence[:cut], (sequence[cut:],))])
            assert [*found, model.score_long(sequence)] == pytest.approx([whole] * 2, abs=tolerance)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 1e-5), ("precise", 2e-6)])
def test_a_long_pass_in_chunks_matches_one_in_a_piece(precision, tolerance):
    model, sequence = load_model(WIDE, 1, precision, "cuda"), bases(40_000)
    chunked = model.score_long(sequence)
    model.network.operations.chunk = len(sequence)
    assert chunked == pytest.approx(model.score_long(sequence), abs=tolerance)


@needs_gpu
@pytest.mark.parametrize("ratio", [10, 5000])
def test_fast_keeps_its_digits_under_one_huge_channel(ratio):
    """The norms see only that channel, and the gains then drop it and restore the others."""
    tensors = dict(SeededTensors(Architecture.from_arc(DEMO), 1, "cpu"))
    tensors["embedding_layer.weight"][:, 0] = 8 * ratio
    for name in (name for name in tensors if name.endswith("scale")):
        tensors[name] *= ratio
        tensors[name][0] = 0
    found, expected = (
        build_model(DEMO, tensors, "fast", device).embed(bases(300), 3)[1:]
        for device in ("cuda", "cpu")
    )
    assert found == pytest.approx(expected, abs=8e-4)


def test_permuted_channels_are_the_same_function():
    architecture, sites = Architecture.from_arc(ODD), [site(90, 90)]
    tensors = SeededTensors(architecture, 1, "cpu")
    plain, shuffled = (
        scores(build_model(ODD, each, "precise", "cpu"), sites)
        for each in (tensors, permuted(tensors, architecture))
    )
    assert plain != shuffled
    assert plain == pytest.approx(shuffled, abs=1e-6)


def test_scoring_reads_only_one_site_ahead():
    counter = itertools.count()
    endless = (site(5, 5, seed=seed) for seed in counter)
    next(load_model(DEMO, 1, "fast", "cpu").score(endless))
    assert next(counter) == 2


def test_precisions_share_weights_that_go_with_the_last_model():
    gc.disable()
    try:
        model = load_model(DEMO, 1, "fast", "cpu")
        other, weights = model.with_precision("precise"), weakref.ref(model.network.weights)
        assert other.network.weights is weights()
        scores(model, [site(5, 5)])
        del model, other
        assert weights() is None
    finally:
        gc.enable()


def test_embedding_of_a_missing_block_is_refused():
    with pytest.raises(JobError, match="blocks 0 to 3, so there is no block 26"):
        load_model(DEMO, 1, "fast", "cpu").embed(b"acgt", 26)


@needs_gpu
def test_running_out_of_memory_changes_no_bits():
    model, sites = load_model(WIDE, 1, "fast", "cuda"), [site(4096, 4096, 3)]
    expected = scores(model, sites)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**31
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            model.score_long(bases(200_000))
        assert scores(model, sites) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
def test_a_seed_gives_the_same_bits_on_a_gpu():
    on_cpu, on_gpu = (SeededTensors(Architecture.from_arc(ODD), 5, at) for at in ("cpu", "cuda"))
    assert [name for name in on_cpu if not torch.equal(on_cpu[name], on_gpu[name].cpu())] == []
