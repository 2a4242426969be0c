"""The published scores give the published answers."""

import pytest

FULL, L40S = "evo2_7b.h100.default.all.tsv", "evo2_7b.l40s.default.subset487.tsv"


@pytest.fixture
def labels(data, monkeypatch):
    monkeypatch.chdir(data / "published-scores")
    return "--labels", data / "41586_2018_461_MOESM3_ESM.xlsx", "--json"


def test_accuracy(study, labels):
    partial = "--baseline", "spliceai.partial.tsv", "--baseline", "REVEL=revel.partial.tsv"
    found = study("evaluate", FULL, *labels, *partial)
    rounded = [
        [round(each["auroc"]["value"], 4) for each in (subset, *subset["baselines"][:2])]
        for subset in found["subsets"]
    ]
    assert rounded == [
        [0.8750, 0.8041, 0.7808],
        [0.8400, 0.8408, 0.7361],
        [0.9528, 0.8754, 0.8873],
        [0.7855, 0.7382, 0.7243],
    ]
    assert [
        (each["variants"], each["damaging"], round(each["auroc"]["value"], 4))
        for each in found["subsets"][0]["baselines"][2:]
    ] == [(877, 263, 0.6895), (373, 55, 0.7132)]
    cuts = [round(each["delta"], 10) for each in found["thresholds"]]
    assert cuts == [-0.0016981959, -0.0009973943, -0.0006977320]
    coding, noncoding = (each["baselines"][0]["difference"] for each in found["subsets"][1:3])
    assert coding["interval"][0] < 0 < coding["interval"][1]
    assert 0 < noncoding["interval"][0] < noncoding["value"] == pytest.approx(0.077, abs=5e-4)


def test_default_precision_changes_with_the_gpu(study, labels):
    found = study("compare", FULL, L40S, *labels, "--subset", "--check", code=1)
    assert (found["shared"], found["only_in_first"], found["only_in_second"]) == (487, 3406, 0)
    assert found["median_difference"] == pytest.approx(1.186e-4, abs=5e-8)
    assert found["largest_difference"] == pytest.approx(5.813e-4, abs=5e-8)
    assert (round(found["spearman"], 5), found["rank_moves"]) == (0.98337, 327)
    assert [len(each["variants"]) for each in found["calls"]] == [8, 13, 22]
    assert [check["met"] for check in found["checks"]] == [True, False, False, True]


def test_float32_does_not(study, labels):
    files = (f"evo2_7b.{gpu}.fp32.subset487.tsv" for gpu in ("h100", "l40s"))
    found = study("compare", *files, *labels, "--check")
    assert [each["changed"] for each in found["calls"]] == [0, 0, 1]
    assert (found["met"], round(found["spearman"], 6), found["rank_moves"]) == (True, 0.999997, 0)
