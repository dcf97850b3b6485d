"""Fine-tune a plain transformers classifier, as a user would have before coming to `eexit speedup`.

python benchmarks/fine_tune.py sentence-transformers/all-MiniLM-L6-v2 banking77/train.parquet OUT
"""

import argparse

import torch
import transformers

import eexit
from eexit.data.roles import load_fresh, load_roles
from eexit.models.model import length_batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("backbone", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-4)
    options = parser.parse_args()
    data = eexit.DataSettings(options.data)
    roles = load_roles(data)
    rows = load_fresh(data, roles.label_names, roles.columns, ["test"]).rows["test"]  # The whole file.
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.backbone)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.backbone, id2label=dict(enumerate(roles.label_names))
    ).train()
    lengths = torch.tensor([len(ids) for ids in tokenizer(list(rows.inputs)).input_ids])
    steps = [
        batch
        for _ in range(options.epochs)
        for batches in [length_batches(lengths + 4 * torch.rand(len(lengths)), 32)]
        for batch in (batches[place] for place in torch.randperm(len(batches)))
    ]
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(steps) // 10, len(steps))
    for batch in steps:
        tokens = tokenizer(
            [rows.inputs[row] for row in batch], padding=True, truncation=True, return_tensors="pt"
        )
        model(**tokens, labels=rows.labels[batch]).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
