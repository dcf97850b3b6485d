import csv
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Normal, kl_divergence

import eexit
from eexit.cli import main
from eexit.conformal.outputs import Rows
from eexit.data.roles import load_roles
from eexit.inputs import input_key
from eexit.methods.routing import route
from eexit.methods.stochastic import WeightNoise
from eexit.models.heads import Heads, cascade_share, fix_input_length, make_head, output_layers
from eexit.pac_bayes.job import split_train
from eexit.pac_bayes.posterior import Posterior
from eexit.report.summary import summary
from eexit.run.folder import open_run
from tests import tiny
from tests.guarantees.synthetic import arrays

QUICK = {"trainer": {"enable_progress_bar": False, "accelerator": "cpu"}}
TEXTS = [text for text, _ in tiny.sentences(60, seed=1)]


def bound(run, out, options=None, **settings):
    settings = eexit.BoundSettings(**{"steps": 20, "draws": 3000} | settings)
    return eexit.bound(run.folder, out, settings, **QUICK | (options or {}))


def named(run, name, role):
    return next((b for b in run.certificate.bounds if (b.name, b.role) == (name, role)), None)


def read_rows(path):
    return list(csv.reader(Path(path).read_text().splitlines()[1:]))


def offline(predictor, texts):
    model = predictor.model
    rows = Rows(torch.tensor([input_key(text) for text in texts]))
    decisions = route(predictor.run.rule, model(model.prepare(texts)), rows)
    pairs = zip(decisions.label, decisions.exit, strict=True)
    return [(predictor.labels[label], model.depths[index]) for label, index in pairs]


@pytest.fixture(scope="module")
def cascade_run(fit_text, tmp_path_factory):
    method = eexit.MethodSettings().updated(schedule={"exits": [1, 3, 4]})
    return fit_text(tmp_path_factory.mktemp("runs") / "cascade", model={"head": "cascade"}, method=method)


@pytest.fixture(scope="module")
def bounded(cascade_run, tmp_path_factory):
    return bound(cascade_run, tmp_path_factory.mktemp("runs") / "bounded", noise=1.0)


def test_heads_that_memorise_random_labels_get_no_certified_bound_below_chance(
    fit_text, tmp_path, monkeypatch
):
    monkeypatch.setattr("eexit.training.checkpoints.StageCheckpoints.load_best", lambda *_: None)
    draw, texts, files = random.Random(0), iter(tiny.sentences(600, seed=7)), {}
    for role, size in {"train": 200, "design": 40, "calibration": 60, "test": 300}.items():
        rows = [(next(texts)[0], draw.choice("ab")) for _ in range(size)]
        files[role] = str(tiny.write_csv(tmp_path / f"{role}.csv", rows))
    run = fit_text(
        tmp_path / "run",
        data=files,
        model={"head": "mlp", "dropout": 0, "exits": [4]},
        training={"batch_size": 25, "head_lr": 0.01, "distillation": 0},
        trainer={"max_epochs": 20},
    )
    published = named(run, "equation_2", "train")
    assert published.value < 0.35 and not published.certified and "memorises" in published.reason
    assert "not certified" in summary(run, details=True)
    assert run.published["observed_gap"] > 0.35
    stochastic = bound(run, tmp_path / "bound", {"trainer": QUICK["trainer"] | {"max_epochs": 2}})
    certified = [b for each in (run, stochastic) for b in each.certificate.bounds if b.certified]
    assert {"clopper_pearson", "pac_bayes_kl"} <= {b.name for b in certified if b.value < 0.9}
    assert min(b.value for b in certified) >= 0.5


def test_a_fitted_run_reports_every_result_with_its_role(text_run):
    results = {(result["name"], result["role"]): result for result in text_run.published["results"]}
    names = {"equation_2", "equation_8", "depth_unaware", *(f"theorem_{n}" for n in (1, 3, 4, 5, 6, 7))}
    assert names <= {name for name, role in results if role == "train"}
    assert {role for (_, role), result in results.items() if result["certified"]} == {"test"}
    assert "threshold" in results["equation_8", "calibration"]["reason"]
    overall = named(text_run, "clopper_pearson", "test")
    assert overall.details["errors"] == round(99 * (1 - text_run.metrics["accuracy"]))
    by_exit = [b for b in text_run.certificate.bounds if b.exit]
    assert sum(b.rows for b in by_exit) == 99 and {
        b.delta * len(text_run.rule.schedule) for b in by_exit
    } == {0.05}


def test_bounds_lapse_under_another_policy(text_run, capsys):
    assert text_run.bounds_under(text_run.rule.with_policy(budget=1))
    assert not text_run.bounds_under(text_run.rule.with_policy(budget=2))
    assert not text_run.bounds_under(text_run.rule.with_policy(stop_when=lambda prefix: True))
    assert main(["evaluate", str(text_run.folder), "--budget", "2", "--json"]) == 0
    output = capsys.readouterr()
    assert "lapse" in output.err and "clopper" not in output.out


def test_test_rows_change_only_the_bounds_on_them(tmp_path):
    given = arrays()
    first = eexit.certify_logits(given, tmp_path / "a")
    second = eexit.certify_logits(given | {"test_labels": given["test_labels"][::-1].copy()}, tmp_path / "b")
    rest = [run.certificate.model_dump(exclude={"bounds", "fingerprints"}) for run in (first, second)]
    assert first.rule == second.rule and rest[0] == rest[1]
    changed = [bound for bound in first.certificate.bounds if bound not in second.certificate.bounds]
    assert {bound.role for bound in changed} == {"test"}


@pytest.mark.parametrize("role", ["design", "calibration"])
def test_test_rows_that_are_another_roles_certify_nothing(tmp_path, role):
    given = arrays()
    given |= {f"test_{part}": given[f"{role}_{part}"] for part in ("logits", "labels")}
    bounds = eexit.certify_logits(given, tmp_path).certificate.bounds
    assert bounds and not any(bound.certified for bound in bounds)


def test_train_rows_among_the_test_rows_do_not_lower_the_bound(fit_text, text_run, role_files, tmp_path):
    mixed = tiny.write_csv(
        tmp_path / "mixed.csv", read_rows(role_files["test"]) + read_rows(role_files["train"])
    )
    run = fit_text(tmp_path / "run", data={"test": str(mixed)}, trainer={"max_epochs": 6})
    assert named(run, "clopper_pearson", "test") == named(text_run, "clopper_pearson", "test")


def test_algorithm_1_runs_on_a_fitted_runs_train_rows(fit_text, role_files, tmp_path):
    method = eexit.MethodSettings().updated(method="exit_rule", exit_rule={"selection": "bound"})
    run = fit_text(tmp_path / "run", method=method)
    assert not run.certificate.certified and named(run, "clopper_pearson", "calibration").certified
    assert eexit.recalibrate(run.folder, role_files["test"], tmp_path / "again").rule == run.rule
    safe = eexit.recalibrate(run.folder, role_files["test"], tmp_path / "safe", method="fast_yet_safe")
    assert not named(safe, "equation_2", "calibration").certified


@pytest.mark.parametrize(
    "options",
    [
        {"signal": "entropy", "selection": "validation"},
        {"signal": "margin", "threshold": 0.9},
        {"signal": "patience", "threshold": 1},
        {"signal": "router", "threshold": 0.85},
        {"signal": "sampled_router", "threshold": 0.85},
    ],
    ids=str,
)
def test_exit_rules_give_the_offline_answers_live(text_run, role_files, tmp_path, options):
    eexit.recalibrate(text_run.folder, role_files["test"], tmp_path, method="exit_rule", exit_rule=options)
    predictor = eexit.load(tmp_path)
    for batch_size in (1, 7):
        assert [(p.label, p.exit) for p in predictor(TEXTS, batch_size=batch_size)] == offline(
            predictor, TEXTS
        )


def test_the_noise_and_the_kl_are_those_of_gaussian_weights():
    torch.manual_seed(0)
    heads = Heads([make_head("linear", 6, 2, 0.0, None) for _ in range(3)], [6] * 3, chained=True)
    fix_input_length(heads)
    posterior, features, spread = Posterior(heads, 0.7), 3 * torch.randn(1, 18), 0.7 / 6**0.5
    weights = [layer.weight for layer in output_layers(heads)]
    priors, means = [w.clone() for w in weights], [w.add_(0.1 * torch.randn_like(w)).clone() for w in weights]
    expected = kl_divergence(Normal(torch.stack(means), spread), Normal(torch.stack(priors), spread)).sum()
    assert float(posterior.kl()) == pytest.approx(float(expected), rel=1e-4)
    noise = WeightNoise(scale=0.7, share=cascade_share(heads))
    ours = noise.added_to(heads(features).expand(3000, -1, -1), torch.arange(3000)).flatten(1)
    literal = []
    for _ in range(3000):
        for weight, mean in zip(weights, means, strict=True):
            weight.copy_(torch.normal(mean, spread))
        literal.append(heads(features).flatten())
    torch.testing.assert_close(ours.mean(0), torch.stack(literal).mean(0), atol=0.07, rtol=0)
    torch.testing.assert_close(ours.T.cov(), torch.stack(literal).T.cov(), atol=0.07, rtol=0)


def test_the_stochastic_predictor_is_the_one_that_was_bounded(bounded, role_files):
    predictor, found = eexit.load(bounded.folder), named(bounded, "pac_bayes_kl", "train")
    assert bounded.certificate.certified and found.certified and found.details["kl"] > 0
    assert bounded.certificate.threshold == found.policy["threshold"] == bounded.rule.rule.threshold
    assert bounded.certificate.threshold >= bounded.certificate.details["conformal_threshold"]
    for batch_size in (1, 7):
        assert [(p.label, p.exit) for p in predictor(TEXTS, batch_size=batch_size)] == offline(
            predictor, TEXTS
        )
    assert eexit.evaluate(bounded.folder)["accuracy"] == bounded.metrics["accuracy"]
    assert bounded.bounds_under(bounded.rule.with_policy(fresh_draws=True)) == (found,)
    assert not bounded.bounds_under(bounded.rule.with_policy(fresh_draws=True, budget=2))

    texts, labels = zip(*read_rows(role_files["train"]) * 10, strict=True)
    own = set(bounded.keys_by_role()["train"][-found.rows :].tolist())
    answers = predictor(texts, fresh_draws=True, batch_size=256)
    wrong = [p.label != y for p, x, y in zip(answers, texts, labels, strict=True) if input_key(x) in own]
    assert answers[:301] != answers[301:602]
    assert sum(wrong) / len(wrong) == pytest.approx(found.details["error"], abs=0.05)


def test_the_bounds_rows_shape_only_the_posterior_and_the_threshold(
    cascade_run, fit_text, role_files, tmp_path
):
    """Other texts and labels, one of them new, take the places of the bound's rows."""
    own, others = set(cascade_run.keys_by_role()["train"][150:].tolist()), iter(tiny.sentences(151, seed=11))
    rows = [
        (next(others)[0], "new" if number % 2 else label) if input_key(text) in own else (text, label)
        for number, (text, label) in enumerate(read_rows(role_files["train"]))
    ]
    data = {"train": str(tiny.write_csv(tmp_path / "train.csv", rows))}
    changed = fit_text(tmp_path / "changed", data=data, model={"head": "cascade"})
    options = {"schedule": {"exits": "designed"}, "score": {"map": "cdf"}}
    runs = [bound(run, tmp_path / f"{n}", options, steps=0) for n, run in enumerate((cascade_run, changed))]
    assert runs[0].rule == runs[1].rule and runs[0].label_names == runs[1].label_names
    torch.testing.assert_close(*(load_file(run.folder / "weights.safetensors") for run in runs))
    trained = bound(changed, tmp_path / "trained", options)
    assert trained.rule.rule.model_dump(exclude={"threshold"}) == runs[0].rule.rule.model_dump(
        exclude={"threshold"}
    )
    before, after = (load_file(run.folder / "weights.safetensors") for run in (runs[1], trained))
    moved = {
        name: after[name] - before[name] for name in before if not torch.equal(before[name], after[name])
    }
    assert moved and all(name.startswith("heads.") and name.endswith(".weight") for name in moved)
    kl = sum(float(change.square().sum()) * change.shape[1] / (2 * 0.3**2) for change in moved.values())
    assert named(trained, "pac_bayes_kl", "train").details["kl"] == pytest.approx(kl, rel=1e-3)


def test_the_command_bounds_an_exit_rule_that_predict_runs(cascade_run, role_files, tmp_path, capsys):
    options = ["--method=exit_rule", "--exit_rule.signal=patience", "--exit_rule.selection=sound_bound"]
    assert (
        main(
            [
                "bound",
                str(cascade_run.folder),
                f"--out={tmp_path}",
                "--bound.draws=500",
                "--bound.steps=5",
                *options,
            ]
        )
        == 0
    )
    output = capsys.readouterr()
    assert not output.out and "PAC-Bayes-kl" in output.err
    assert named(open_run(tmp_path), "pac_bayes_kl", "train").details["candidates"] == 3
    assert main(["predict", str(tmp_path), role_files["test"], "--policy", "{fresh_draws: true}"]) == 0
    assert [len(json.loads(line)["set"]) for line in capsys.readouterr().out.splitlines()] == [1] * 99


def test_what_the_bound_cannot_cover_is_refused(cascade_run, bounded, fit_text, role_files, tmp_path):
    train = str(shutil.copy(role_files["train"], tmp_path))
    moved = fit_text(tmp_path / "moved", data={"train": train}, trainer={"max_epochs": 1})
    tiny.write_csv(Path(train), read_rows(train)[1:])
    tuned = fit_text(tmp_path / "tuned", training={"regime": "joint"}, trainer={"max_epochs": 1})
    config = tuned.folder / "config.yaml"
    config.write_text(config.read_text().replace("regime: joint", "regime: frozen"))
    for run, options, settings, message in [
        (tuned, {}, {}, "regime frozen"),
        (bounded, {}, {}, "regime frozen"),
        (moved, {}, {}, "have changed"),
        (cascade_run, {"method": "mondrian_label"}, {}, "cannot pay"),
        (cascade_run, {"method": "exit_rule", "exit_rule": {"selection": "bound"}}, {}, "sound_bound"),
        (cascade_run, {}, {"prior_share": 0.99}, "prior_share"),
        (cascade_run, {}, {"noise": 0}, "noise"),
    ]:
        with pytest.raises(eexit.EexitError, match=message):
            bound(run, tmp_path / "new", options, **settings)
    assert not (tmp_path / "new").exists()


def test_bounds_count_clusters_and_recalibration_leaves_out_used_ones(fit_text, tmp_path):
    def table(name, seed):
        rows = [(*row, f"p{number // 3}") for number, row in enumerate(tiny.sentences(450, seed))]
        return str(tiny.write_csv(tmp_path / name, rows, ("text", "label", "patient")))

    path, roles = table("old.csv", 3), dict.fromkeys(("train", "design", "calibration", "test"))
    data = roles | {"path": path, "cluster_column": "patient"}
    run = fit_text(tmp_path / "run", data=data, trainer={"max_epochs": 1})
    prior, own = split_train(load_roles(eexit.DataSettings(**data)).rows["train"], 0.6)
    assert (len(prior), len(own), len(own.clusters.unique())) == (3 * 45, 30, 30)
    assert not torch.isin(own.clusters, prior.clusters).any()
    stochastic = bound(run, tmp_path / "bound", prior_share=0.6, steps=0)
    assert named(stochastic, "pac_bayes_kl", "train").rows == 30
    again = eexit.recalibrate(stochastic.folder, table("new.csv", 4), tmp_path / "again")
    assert again.certificate.n_calibration == 27 + 27 and not again.certificate.bounds[0].certified
