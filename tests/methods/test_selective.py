"""`--max_error` on simulated logits: its search, its messages, its table and its page."""

import re
from dataclasses import replace

import pytest
import torch

import eexit
from eexit.methods.confidence import log_odds
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.methods.selective import loosest_passing
from eexit.methods.settings import MethodSettings
from eexit.metrics.routed import measure_and_check
from eexit.report.summary import evaluation_summary
from eexit.run.logits import read_outputs


def logits_file(sizes=(600, 1000, 1500), strength=(2.0, 3.0, 3.2, 3.2), strange=False):
    """Four exits that share a row's noise. A fifth of the rows are hopeless at every exit."""
    arrays = {"label_names": ["<a1>", "b", "c", "d", "e"]}
    for seed, (role, n) in enumerate(zip(("design", "calibration", "test"), sizes, strict=True)):
        generator = torch.Generator().manual_seed(seed)
        labels, hopeless = torch.randint(5, (n,), generator=generator), torch.arange(n) % 5 == 0
        noise = torch.randn(n, 1, 5, generator=generator) + 0.3 * torch.randn(n, 4, 5, generator=generator)
        logits = noise + torch.tensor(strength)[:, None] * torch.eye(5)[labels][:, None]
        logits[hopeless] = 0.1 * noise[hopeless]
        arrays |= {f"{role}_logits": logits, f"{role}_labels": labels}
        if strange:
            arrays[f"{role}_strangeness"] = torch.rand(n, 1, generator=generator) + 0.002 * noise[..., 0]
    return arrays


def decisions(run, rule=None):
    test = read_outputs(run.folder / "logits.npz")[0]["test"]
    return route(rule or run.rule, torch.cat([chunk.logits for chunk in test]), test.rows, True), test


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return eexit.certify_logits(logits_file(), tmp_path_factory.mktemp("selective"), max_error=0.05)


def test_the_search_answers_what_the_last_exit_would_and_gives_up_on_hopeless_rows(run, tmp_path):
    alone = eexit.certify_logits(logits_file(), tmp_path, max_error=0.05, schedule={"exits": [4]})
    assert alone.metrics.answered_rate > 0.6 and alone.metrics.flops_fraction == 1
    assert run.metrics.answered_rate > alone.metrics.answered_rate - 0.04
    assert run.metrics.flops_fraction < 0.55
    found, test = decisions(run)
    assert (found.exit[::5] < run.rule.schedule[-1]).float().mean() > 0.9 and not found.answered[::5].any()
    assert run.metrics.answered_rate == pytest.approx(float(found.answered.double().mean()))
    errors = (found.label != test.labels)[found.answered]
    assert run.metrics.answered_error == pytest.approx(float(errors.double().mean()))
    assert torch.equal(found.sets.sum(1), torch.where(found.answered, 1, 3))
    assert found.sets.gather(1, found.label[:, None]).all()


def test_the_table_and_the_page_lead_with_the_promise(run):
    table, page = " ".join(str(run).split()), (run.folder / "report.html").read_text()
    for text in (table, page):
        assert "at most 5% of the answered rows are wrong" in text and "no out-of-scope test" in text
        assert "coverage" not in text.lower()
    assert page.index("answered rows are wrong") < page.index("Share answered against error")
    assert "Commonest confusions" in page and "<a1>" not in page and "&lt;a1&gt;" in page
    by_label = page[page.index("By true label") : page.index("Commonest confusions")]
    errors = re.findall(r"([\d.]+) \([\d.]+ to", by_label)
    assert len(errors) == 5 and errors == sorted(errors, reverse=True)
    point = run.diagnostics.answer_curves["last_exit"][-1]
    assert point["answered_rate"] == 1
    assert point["answered_error"] == pytest.approx(1 - run.metrics.accuracy_by_exit[-1])


def test_lost_accuracy_and_a_label_whose_answers_are_often_wrong_get_warnings(run):
    _, test = decisions(run)
    logits = torch.cat([chunk.logits for chunk in test])
    logits[:, -1] = 9 * torch.eye(5)[test.labels]
    logits[test.labels == 1, :-1, 2] += 6
    metrics = measure_and_check(run.rule, run.certificate, None, replace(test, logits=logits))
    text = " ".join(evaluation_summary(run, metrics).split())
    assert "exceeds the promise by more than luck explains" in text and "--schedule.exits [4]" in text
    assert re.search(r"far less often than 95.0%: 'b' \([^)]*\)\. .* A lower --max_error", text)
    assert not re.search("luck explains|far less", " ".join(str(run).split()))


def test_the_stored_method_calibrates_to_the_same_rule_and_its_policy_is_fixed(run):
    calibration = read_outputs(run.folder / "logits.npz")[0]["calibration"]
    assert run.method.certify(calibration)[0] == run.rule
    with pytest.raises(eexit.EexitError, match="own stopping policy"):
        run.rule.under({"budget": 2})


def test_calibration_and_test_rows_influence_no_choice(run, tmp_path):
    other = logits_file(strength=(0.5, 1.0, 1.5, 4.0))
    mixed = other | {name: value for name, value in logits_file().items() if name.startswith("design")}
    assert eexit.certify_logits(mixed, tmp_path, max_error=0.05).method.stored() == run.method.stored()


def test_when_nothing_can_be_answered_the_advice_works(tmp_path):
    weak = {"strength": (1.0, 1.5, 2.0, 2.0)}
    run = eexit.certify_logits(logits_file((2000, 200, 500), **weak), tmp_path / "a", max_error=0.03)
    statement = run.certificate.statement
    assert not run.certificate.certified and "no row is answered" in statement
    assert run.metrics.answered_rate == 0 and run.metrics.answered_error is None
    assert "NOT CERTIFIED" in str(run) and "None is certified" in (run.folder / "report.html").read_text()
    level = float(re.search(r"--max_error (\S+) would", statement)[1])
    rows = int(re.search(r"about (\S+) calibration rows would", statement)[1].replace(",", ""))
    for name, n, error in (("b", 200, level), ("c", rows, 0.03)):
        advised = eexit.certify_logits(logits_file((2000, n, 500), **weak), tmp_path / name, max_error=error)
        assert advised.certificate.certified


def test_calibration_rows_alone_will_do_and_a_cap_on_cost_is_kept(tmp_path):
    alone = {name: value for name, value in logits_file().items() if not name.startswith("design")}
    assert eexit.certify_logits(alone, tmp_path / "a", max_error=0.1).metrics.answered_rate > 0.3
    capped = eexit.certify_logits(logits_file(), tmp_path / "b", max_error=0.05, max_flops=0.3)
    assert capped.metrics.flops_fraction <= 0.32 and capped.metrics.answered_rate > 0.2


@pytest.mark.parametrize(
    ("options", "schedule"),
    [({}, (3,)), ({"max_flops": 0.5}, (1,)), ({"schedule": {"exits": [2, 4]}}, (1, 3))],
)
def test_a_search_that_expects_no_answers_keeps_the_cap_and_the_given_exits(options, schedule):
    design = read_outputs(logits_file((600, 10, 10), strength=(-9.0,) * 4))[0]["design"]
    method = design_method(MethodSettings().updated(max_error=0.001, **options), design, 4, 2995)
    assert method.search["chosen"]["estimated_answered_rate"] == 0
    assert method.schedule == schedule and not method.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.001}, "needs at least 2,995"),
        ({"max_error": 5}, "max_error must lie"),
        ({"max_error": 0.05, "max_set_size": 2}, "does not read max_set_size"),
        ({"max_error": 0.05, "out_of_scope": True}, "without strangeness"),
        ({"flag_rate": 0.1}, "Add out_of_scope true"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(eexit.EexitError, match=message):
        eexit.certify_logits(logits_file(), tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"max_error": 0.05}, True),
        ({"plain": True}, True),
        ({"plain": True, "policy": {"max_depth": 2}}, True),
        ({"method": "tight", "plain": True}, False),
    ],
)
def test_strange_rows_are_unanswered_and_held_only_where_the_guarantee_allows(tmp_path, options, holds):
    run = eexit.certify_logits(logits_file(strange=True), tmp_path, out_of_scope=True, **options)
    found, test = decisions(run)
    plain = decisions(run, run.rule.with_fields({"scope_test": None}))[0]
    strangeness = test.rows.strangeness.gather(1, found.exit[:, None])[:, 0]
    early = found.exit < run.rule.schedule[run.rule.last_position]
    assert found.exit.max() <= run.rule.schedule[run.rule.last_position]
    assert found.out_of_scope.any() and not (found.out_of_scope & found.answered).any()
    assert strangeness[found.out_of_scope].min() > 0.95
    assert strangeness[early].max() < 0.95 if holds else torch.equal(found.exit, plain.exit)
    bound = run.certificate.details["out_of_scope"]["flag_rate_bound"]
    assert run.metrics.out_of_scope_rate == pytest.approx(float(found.out_of_scope.double().mean()))
    assert run.metrics.out_of_scope_rate < bound < 0.05
    assert "lapses as they enter the traffic" in " ".join(str(run).split())


def test_a_share_of_delta_is_handed_on_by_a_pass_and_lost_by_a_failure():
    assert loosest_passing([0.0, 0.04, 0.05, 0.06, 0.0], {1: 1.0}, 0.05) == 2
    assert loosest_passing([0.02, 0.02, 0.04], {0: 0.5, 1: 0.5}, 0.05) == 2
    assert loosest_passing([0.03, 0.02, 0.04], {0: 0.5, 1: 0.5}, 0.05) == 1
    assert loosest_passing([0.03, 0.03, 0.0], {0: 0.5, 1: 0.5}, 0.05) is None


def test_log_odds_do_not_saturate():
    logits = torch.tensor([[1.0, 2.0, 0.5], [200.0, 0.0, -torch.inf], [3.0, 3.0, -torch.inf]])
    expected = [float(logits[0].double().div(2).softmax(0).max().logit()), 100.0, 0.0]
    assert log_odds(logits, 2.0).tolist() == pytest.approx(expected, abs=1e-5)
