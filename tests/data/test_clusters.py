from collections import Counter

import pytest

from eexit import DataSettings, EexitError
from eexit.data.roles import load_roles
from tests.data.reading import load_held_out
from tests.tiny import write_csv

HEADER = ("text", "label", "Patient")


def visits(patients, sizes=(1, 2, 30)):
    return [
        (f"p{patient} v{visit}", "ab"[(patient + visit) % 2], f"P{patient}" if visit % 2 else f" p{patient}")
        for patient in patients
        for visit in range(sizes[patient % len(sizes)])
    ]


def patients_of(rows):
    return Counter(int(text.split()[0][1:]) for text in rows.inputs)


def test_each_cluster_has_one_role_and_only_train_keeps_all_its_rows(tmp_path):
    path = write_csv(tmp_path / "visits.csv", visits(range(100)), HEADER)
    roles = load_roles(DataSettings(str(path), cluster_column="patient"))
    found = {role: patients_of(rows) for role, rows in roles.rows.items()}
    assert [len(patients) for patients in found.values()] == [50, 14, 18, 18]
    assert set().union(*found.values()) == set(range(100))
    assert all(count == (1, 2, 30)[patient % 3] for patient, count in found.pop("train").items())
    assert all(set(patients.values()) == {1} for patients in found.values())
    assert (roles.columns.inputs, roles.columns.cluster) == (("text",), "Patient")


def test_neither_a_clusters_role_nor_its_row_depends_on_size_or_order(tmp_path):
    path = write_csv(tmp_path / "visits.csv", visits(range(100), sizes=(1, 10)), HEADER)
    draws = [load_roles(DataSettings(str(path), cluster_column="patient", seed=seed)) for seed in range(40)]
    for role in ("calibration", "test"):
        rows = [text.split() for roles in draws for text in roles.rows[role].inputs]
        large = [int(visit[1:]) for patient, visit in rows if int(patient[1:]) % 2]
        # Three standard errors of 720 fair coins, and of the mean of 360 uniform digits.
        assert len(large) / len(rows) == pytest.approx(0.5, abs=0.056)
        assert sum(large) / len(large) == pytest.approx(4.5, abs=0.46)


def test_a_cluster_that_training_has_is_left_out_of_a_held_out_file(tmp_path):
    train = str(write_csv(tmp_path / "old.csv", visits(range(40)), HEADER))
    recent = str(write_csv(tmp_path / "new.csv", visits(range(30, 80)), HEADER))
    roles = load_roles(DataSettings(train=train, calibration=recent, test=recent, cluster_column="patient"))
    assert set(patients_of(roles.rows["calibration"]) + patients_of(roles.rows["test"])) == set(range(40, 80))
    assert any("10 clusters are left out" in notice for notice in roles.notices)


def test_later_files_are_read_by_the_runs_cluster_column(tmp_path):
    path = str(write_csv(tmp_path / "visits.csv", visits(range(100)), HEADER))
    roles = load_roles(DataSettings(path, cluster_column="patient"))
    rows, _ = load_held_out(DataSettings(path), roles.label_names, roles.columns, "calibration")
    assert patients_of(rows) == Counter(range(100))
    bare = DataSettings(str(write_csv(tmp_path / "bare.csv", [row[:2] for row in visits(range(9))])))
    assert "each row counts on its own" in " ".join(
        load_held_out(bare, roles.label_names, roles.columns, "test")[1]
    )


def test_a_missing_cluster_or_the_label_as_cluster_is_refused(tmp_path):
    path = str(write_csv(tmp_path / "visits.csv", [*visits(range(30)), ("alone", "a", "")], HEADER))
    with pytest.raises(EexitError, match="row 332"):
        load_roles(DataSettings(path, cluster_column="patient"))
    with pytest.raises(EexitError, match="both the cluster and the label"):
        load_roles(DataSettings(path, cluster_column="label"))
