"""What the engine's tests share. Imports nothing that a GPU machine lacks."""

import csv
import random
from itertools import groupby

import pytest
import torch
import yaml

from workloads.evo2.architecture import shipped
from workloads.evo2.interface import Site

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

ENGINES = [
    ("cpu", "precise"),
    pytest.param("cuda", "precise", marks=needs_gpu),
    pytest.param("cuda", "fast", marks=needs_gpu),
]

DEMO = shipped("demo")
ONE_OF_EACH = {key: value for key, value in DEMO.items() if "layer" in key}
# Three heads, filter groups that fill no tile, and blocks that read the attention's output.
ODD = DEMO | {
    "hidden_size": 96,
    "num_filters": 96,
    "num_attention_heads": 3,
    "inner_mlp_size": 200,
    "hcs_filter_groups": 8,
    "hcs_filter_length": 4,
    "hcm_filter_groups": 4,
    "state_size": 5,
    "attn_layer_idxs": [0],
    "hcs_layer_idxs": [3],
    "use_interpolated_rotary_pos_emb": False,
}


def bases(length, seed=0):
    return bytes(random.Random(seed).choices(b"ACGT", k=length))


def site(prefix, suffix, alternates=1, seed=0):
    tail = bases(suffix - 1, seed + 1)
    alleles = [bytes([base]) for base in b"ACGTNacgt"[: alternates + 1]]
    return Site(bases(prefix, seed), tuple(allele + tail for allele in alleles))


def scores(model, sites):
    return [score for of_site in model.score(sites) for score in of_site]


def parity_case(data, name):
    """A parity model's architecture and file, and each site's windows, ref_score and deltas."""
    folder = data / "parity" / name
    region = "".join((data / "GRCh37_17_41100001-41300000.fa").read_text().split()[1:]).encode()
    table = csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t")
    expected = []
    for position, group in groupby(table, key=lambda row: int(row["pos"])):
        rows, at = list(group), position - 41_100_001
        alts = [(row["alt"].encode() + region[at + len(row["ref"]) :])[:4096] for row in rows]
        windows = Site(region[at - 4096 : at], (region[at : at + 4096], *alts))
        deltas = [float(row["delta"]) for row in rows]
        expected.append((windows, float(rows[0]["ref_score"]), deltas))
    return yaml.safe_load((folder / "architecture.yml").read_text()), folder / "model.pt", expected
