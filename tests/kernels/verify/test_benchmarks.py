"""The benchmark's inputs, bookkeeping and driver. Nothing here needs the peers or a clock."""

import pytest

from benchmarks.verify import contenders, report, timing
from benchmarks.verify.cases import Case, make_inputs


@pytest.mark.parametrize("acceptance", [0.5, 0.8])
@pytest.mark.parametrize(
    ("sampling", "method"), [("greedy", "match"), ("top-p", "match"), ("top-k-p", "rejection")]
)
def test_cases_have_their_stated_acceptance(sampling, method, acceptance):
    inputs = make_inputs(Case(500, 2000, "chain-1", sampling, method, acceptance), "cpu")
    lengths = contenders.forerun(inputs)()
    assert lengths.float().mean() - 1 == pytest.approx(acceptance, abs=0.04)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_failing_peer_stops_no_other(device, monkeypatch):
    def fails_to_build(inputs):
        raise ImportError("no compiler")

    broken = contenders.Contender("broken", fails_to_build, lambda case: True)
    monkeypatch.setattr(contenders, "CONTENDERS", (broken, contenders.CONTENDERS[0]))
    results = timing.measure(Case(64, 1, "tree-4", "greedy", "match", 1.0), "cpu")["results"]
    assert results["broken"] == {"error": "ImportError: no compiler"}
    assert results["forerun"]["tokens_per_step"] > 1


def test_each_case_is_judged_against_its_fastest_peer():
    def case(method, **times):
        results = {name: {"graph_us": time} for name, time in times.items()}
        results["broken"] = {"error": ""}
        return {"method": method, "sampling": "greedy", "shape": "chain-3", "results": results}

    cases = [case("match", forerun=2, a=1, b=9), case("match", forerun=1, a=9, b=8)]
    cases += [case("match", forerun=1), case("block", forerun=1, a=100)]
    row = report.summary(cases, "graph_us").replace(report.TIMES, "").splitlines()[2]
    assert row == "| All but `block` | 2 of 3 | 2.00 | 0.50 | 8.00 |"
