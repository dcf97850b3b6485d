import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eexit
from eexit.data.roles import load_roles
from eexit.run.models import load_model
from eexit.training.solving import PENALTIES, DesignRows, regressions, smoothed, with_ones


def problem(rows, width, n_labels=4):
    """Correlated features of variance 1, and labels that depend on them with noise."""
    generator = torch.Generator().manual_seed(0)
    shared, own, mixing, truth = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, 3), (rows, width), (3, width), (width, n_labels))
    )
    features = shared @ mixing + own
    labels = torch.multinomial((own @ truth / width**0.5 * 3).softmax(-1), 1, generator=generator)[:, 0]
    return features / features.std(0, correction=0) + 5, labels


@pytest.mark.parametrize(("rows", "width"), [(300, 12), (60, 90)])
def test_each_solution_is_scikit_learns_at_that_penalty(rows, width):
    features, labels = problem(rows, width)
    for penalty, layer in zip(PENALTIES, regressions(features, labels, 4), strict=True):
        if 1 <= penalty <= 64:
            expected = LogisticRegression(C=1 / penalty, solver="newton-cholesky").fit(
                features.double(), labels
            )
            found = (with_ones(features) @ layer).softmax(-1)
            assert abs(found.numpy() - expected.predict_proba(features)).mean() < 0.01


@pytest.mark.parametrize("features", [torch.ones(5, 3), torch.randn(1, 3), torch.eye(5) * 1e6])
def test_constant_features_and_absent_labels_give_finite_layers(features):
    labels = torch.arange(len(features)) % 2
    judge = DesignRows(with_ones(features), torch.zeros(len(labels), 3), smoothed(labels, 3))
    assert judge.best(regressions(features, labels, 3))[0].isfinite().all()


@pytest.mark.parametrize("noise", [0.0, 1e-7])
def test_features_that_vary_only_by_rounding_get_no_weight(noise):
    """As the summary token's are at the embeddings. In float32 their mean is none of their values."""
    features, labels = problem(100, 16)
    for layer in regressions(features[0] * (1 + noise * features), labels, 4):
        assert not layer[:-1].any() and layer[-1].isfinite().all()


@pytest.mark.parametrize("pooling", ["fixed", "tokens"])
def test_heads_that_barely_trained_end_as_good_as_a_regression(fit_text, role_files, tmp_path, pooling):
    run = fit_text(
        tmp_path,
        model={"pooling": pooling},
        training={"head_lr": 1e-6, "solve_heads": True},
        trainer={"max_epochs": 1},
    )
    model, rows = load_model(run, "cpu"), load_roles(eexit.DataSettings(**role_files)).rows
    train, *others = (model.prepare(rows[role].inputs) for role in ("train", "calibration", "test"))
    labels = torch.cat([rows["calibration"].labels, rows["test"].labels])
    found = torch.cat([model(batch) for batch in others]).argmax(-1) == labels[:, None]
    for index in (0, -1):
        regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        regression.fit(model.pooled(train)[index], rows["train"].labels)
        expected = regression.score(torch.cat([model.pooled(batch)[index] for batch in others]), labels)
        assert found[:, index].double().mean() > max(0.5, expected - 0.05)
