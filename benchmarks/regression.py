"""The accuracy of frozen heads beside scikit-learn's logistic regression on the same block's features.

    python benchmarks/regression.py BACKBONE DATA [DATA ...] --cache FOLDER

The regression has standardised features, and C = 1 or the C that is most accurate on the design rows.
Accuracy is over the calibration and test rows together.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import eexit
from eexit.run.models import load_model
from eexit.tasks.classification.rows import StoredRoles
from eexit.training.features import FeatureCache

STRENGTHS = (0.001, 0.01, 0.1, 1.0, 10.0)
QUIET = {"enable_progress_bar": False, "logger": False}


def regression(*roles: tuple[Tensor, Tensor]) -> tuple[float, float]:
    """From the features and labels of the train, design and held-out rows: accuracy at C = 1, and tuned."""
    scaler, model = (
        StandardScaler().fit(roles[0][0].numpy()),
        LogisticRegression(max_iter=500, warm_start=True),
    )
    train, design, held_out = ((scaler.transform(rows.numpy()), labels.numpy()) for rows, labels in roles)
    found = {}
    for strength in STRENGTHS:
        model.set_params(C=strength).fit(*train)
        found[strength] = model.score(*design), model.score(*held_out)
    return found[1.0][1], max(found.values(), key=lambda scores: scores[0])[1]


def compare(run: eexit.Run, cache: Path) -> None:
    model, stored = load_model(run, "cpu"), StoredRoles(run, {})
    features, roles = FeatureCache(cache, model), {}
    for role, rows in stored.roles.rows.items():
        rows = stored.fitted(role) if role in ("train", "design") else rows
        features.fill(model, rows, role, 32)
        roles[role] = features(rows.keys), rows.labels
    held_out = tuple(map(torch.cat, zip(roles["calibration"], roles["test"], strict=True)))
    solved = model.heads(held_out[0]).argmax(-1)
    state = torch.load(run.folder / "checkpoints/heads/best.ckpt")["state_dict"]
    model.heads.load_state_dict({name.removeprefix("network."): value for name, value in state.items()})
    trained = model.heads(held_out[0]).argmax(-1)
    for index in (0, -1):
        parts = [
            (rows.split(model.heads.widths, 1)[index], labels)
            for rows, labels in (roles["train"], roles["design"], held_out)
        ]
        own = [float((each[:, index] == held_out[1]).double().mean()) for each in (trained, solved)]
        cells = " | ".join(f"{value:.3f}" for value in (*regression(*parts), *own))
        print(f"| {len(roles['train'][1]):,} | {model.depths[index]} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 2000, 0], help="Train rows; 0 is all.")
    options = parser.parse_args()
    for data in options.data:
        print(f"{data}\n| Train rows | Block | C = 1 | Tuned C | Epochs alone | Solved |")
        for rows in options.rows:
            with tempfile.TemporaryDirectory() as out:
                start = time.process_time()
                settings = {"max_length": 128, "train_rows": rows or None, "cache": options.cache}
                run = eexit.fit(out, data, options.backbone, method="last_exit", trainer=QUIET, **settings)
                print(f"The fit took {time.process_time() - start:.0f} CPU seconds.")
                compare(run, options.cache)


if __name__ == "__main__":
    main()
