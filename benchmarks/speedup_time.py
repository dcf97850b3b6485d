"""The time of a call from raw text, beside what a user would run without eexit.

python benchmarks/speedup_time.py exports MODEL '[EXPORT, ...]'   int8 exports of `eexit speedup MODEL`
python benchmarks/speedup_time.py eager BACKBONE RUN              a run at batch 1, against its FLOPs
python benchmarks/speedup_time.py long_texts RUN_OR_EXPORT        100,000 characters, against them cut first

The rows are the run's test rows. The baselines use transformers, torch and ONNX Runtime alone, with their
default settings. Contestants take turns in a random order, and rest in between until no thread spins.
"""

import copy
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import eexit  # Before ONNX Runtime, so that its telemetry is off.

# isort: split
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from jsonargparse import auto_cli
from onnxruntime.quantization import QuantType, quantize_dynamic

from eexit.bench import timing
from eexit.bench.contestants import without_exits
from eexit.data.rows import LabelledRows
from eexit.models.flops import FlopsModel
from eexit.run.logits import read_outputs
from eexit.serving.engines.onnx.graphs import open_session
from eexit.tasks.classification.exported import source_test_rows
from eexit.tasks.classification.rows import StoredRoles

BATCH, REST_SECONDS, LONG = 32, 0.05, 100_000
PLAIN = "plain int8"

Texts = list[str]
Contestant = Callable[[Texts], Any]


def own_test_rows(predictor: eexit.Predictor) -> LabelledRows:
    run = predictor.run
    if run.kind == "export":
        return source_test_rows(run)
    return StoredRoles(run, read_outputs(run.folder / "logits.npz")[0]).role("test")


def parts(texts: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(texts[first : first + size]) for first in range(0, len(texts), size)]


def race(contestants: Mapping[str, Contestant], turns: list[Texts], repeats: int) -> dict[str, np.ndarray]:
    """Each contestant's seconds [repeats, turns], after one turn to warm up."""
    seconds, draw = {name: np.empty((repeats, len(turns))) for name in contestants}, np.random.default_rng(0)
    for contestant in contestants.values():
        contestant(turns[0])
    for repeat, turn in np.ndindex(repeats, len(turns)):
        for name in draw.permutation(list(contestants)):
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            contestants[name](turns[turn])
            seconds[name][repeat, turn] = time.perf_counter() - start
    return seconds


def in_calls(contestant: Contestant, size: int, texts: Texts) -> list[Any]:
    return [answer for part in parts(texts, size) for answer in contestant(part)]


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class PlainInt8:
    """The checkpoint under ONNX Runtime's dynamic int8. A call's texts are sorted by length into batches."""

    def __init__(self, name: str, file: Path, threads: int) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if not file.exists():
            model = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name)).eval()
            example = tokenizer(
                ["a good film", "it is not that bad at all"], padding=True, return_tensors="pt"
            )
            axes = [{0: "rows", 1: "tokens"}] * 2
            program = torch.onnx.export(
                model, (example.input_ids, example.attention_mask), dynamic_shapes=axes, verbose=False
            )
            graph: onnx.ModelProto = program.model_proto
            del graph.graph.value_info[
                :
            ]  # The quantiser infers the shapes again, and refuses any that differ.
            quantize_dynamic(graph, file, weight_type=QuantType.QInt8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = open_session(file, options)
        self.pad_id, self.tokenizer = tokenizer.pad_token_id, tokenizer.backend_tokenizer
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(512, tokenizer.model_max_length))

    def __call__(self, texts: Texts) -> list[int]:
        tokens, labels = [each.ids for each in self.tokenizer.encode_batch_fast(texts)], [0] * len(texts)
        for rows in parts(sorted(range(len(texts)), key=lambda row: len(tokens[row])), BATCH):
            longest = len(tokens[rows[-1]])
            ids = np.array([tokens[row] + [self.pad_id] * (longest - len(tokens[row])) for row in rows])
            feed = {"input_ids": ids, "attention_mask": (ids != self.pad_id).astype(np.int64)}
            for row, label in zip(rows, self.session.run(None, feed)[0].argmax(-1).tolist(), strict=True):
                labels[row] = label
        return labels


def exports(
    model: str,
    folders: list[str],
    rows: int = 512,
    repeats: int = 3,
    threads: int = 0,
    plain: str | None = None,
    one_pool: bool = False,
) -> None:
    """Time int8 exports against the plain model's dynamic int8.

    Args:
        model: The classifier that was sped up.
        folders: Its exports, from runs with the same test rows.
        rows: Test rows that are timed. Agreement is measured on all.
        repeats: Passes over them.
        threads: For every contestant; by default one for each core.
        plain: A file in which to keep the plain model's int8 graph for later.
        one_pool: Give the process one pool of threads, which the stages and the baseline all use.
    """
    if one_pool:
        onnxruntime.set_global_thread_pool_sizes(threads, 1)
    with tempfile.TemporaryDirectory() as scratch:
        baseline = PlainInt8(model, Path(plain or Path(scratch, "plain.onnx")), threads)
    predictors = {Path(folder).name: eexit.load(folder, threads=threads) for folder in folders}
    test = own_test_rows(next(iter(predictors.values())))
    texts, expected = list(test.inputs), test.labels.numpy()
    print(timing.machine(torch.device("cpu")) | {"threads": threads or "default"})
    print(f"{PLAIN}: agreement {np.mean(np.array(in_calls(baseline, 1, texts)) == expected):.4f} at batch 1")
    contestants: dict[str, Contestant] = {PLAIN: baseline}
    for name, predictor in predictors.items():
        answers, n_blocks = predictor(texts), int(predictor.engine.reference["n_blocks"])
        agreement = np.mean([predictor.labels.index(each.label) for each in answers] == expected)
        again = np.mean([each.exit > n_blocks for each in answers])
        print(
            f"{name}: agreement {agreement:.4f} on {len(texts):,} rows, FLOPs "
            f"{predictor.run.metrics.flops_fraction:.3f}, stages {predictor.engine.depths}, "
            f"{again:.2%} in float32"
        )
        staying = copy.copy(predictor)
        staying.engine = without_exits(predictor.engine, predictor.engine.depths.index(n_blocks))
        contestants |= {name: predictor, f"{name}, no row exits": staying}
    for title, call, turn in [
        ("Batch 1", 1, BATCH),
        ("32 a call", BATCH, 2 * BATCH),
        ("Batches of 32 from calls of 128", 4 * BATCH, 4 * BATCH),
    ]:
        racers = {name: partial(in_calls, each, call) for name, each in contestants.items()}
        seconds = race(racers, parts(texts[:rows], turn), repeats)
        print(title)
        for name, own in seconds.items():
            print(
                f"  {name}: {1000 * own.sum() / repeats / len(texts[:rows]):.2f} ms a row, "
                f"{timing.show(timing.ratio(own, seconds[PLAIN]))} of {PLAIN}'s time, "
                f"{timing.show(timing.ratio(seconds[PLAIN], own))} times as fast",
                flush=True,
            )


def eager(backbone: str, run: str, rows: int = 512, repeats: int = 3, threads: int = 0) -> None:
    """Time a run at batch 1 against its backbone in transformers, which has no head to compute."""
    predictor = eexit.load(run, device="cpu", threads=threads)
    texts = list(own_test_rows(predictor).inputs)[:rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    model = transformers.AutoModel.from_pretrained(backbone).eval()

    @torch.inference_mode()
    def stock(texts: Texts) -> Any:
        return model(**tokenizer(texts, truncation=True, return_tensors="pt")).last_hidden_state

    costs = FlopsModel(predictor.model).costs(predictor.model.lengths(texts))
    exits = torch.tensor([costs.depths.index(each.exit) for each in predictor(texts)])
    flops = float(costs.spent(predictor.run.rule.schedule, exits).sum() / costs.full.sum())
    racers = {"run": partial(in_calls, predictor, 1), "stock": partial(in_calls, stock, 1)}
    seconds = race(racers, parts(texts, BATCH), repeats)
    share = timing.ratio(seconds["run"], seconds["stock"])
    print(
        f"{torch.get_num_threads()} threads. "
        f"Stock {1000 * seconds['stock'].sum() / repeats / len(texts):.2f} ms. "
        f"FLOPs {flops:.3f}, time {timing.show(share, 3)}: FLOPs {share['value'] - flops:+.3f}"
    )


def long_texts(folder: str, rows: int = 16, repeats: int = 3, threads: int = 0) -> None:
    """Time texts of 100,000 characters against the same texts, cut after the last word that is kept."""
    predictor = eexit.load(folder, device="cpu", threads=threads)
    sentences, draw = list(own_test_rows(predictor).inputs), np.random.default_rng(0)
    whole = [" ".join(draw.choice(sentences, LONG // 10))[:LONG] for _ in range(rows)]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(Path(folder, "tokenizer.json")))
    kept = tokenizer(
        whole, truncation=True, max_length=predictor.engine.max_length, return_offsets_mapping=True
    )
    ends = [max(end for _, end in offsets) for offsets in kept.offset_mapping]
    cut = {text: text[: text.index(" ", end)] for text, end in zip(whole, ends, strict=True)}
    pairs = zip(predictor(whole), predictor(list(cut.values())), strict=True)
    print(f"Same answers and scores: {all(vars(one) == vars(other) for one, other in pairs)}")
    for size in (1, rows):
        racers = {"whole": predictor, "cut": lambda texts: predictor([cut[text] for text in texts])}
        seconds = race(racers, parts(whole, size), repeats)
        share = timing.ratio(seconds["whole"], seconds["cut"])
        print(f"{size} a call: {timing.show(share)} of the cut texts' time")


if __name__ == "__main__":
    auto_cli([exports, eager, long_texts])
