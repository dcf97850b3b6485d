"""What a user could run without eexit: the plain model in ONNX Runtime, and a regression on TF-IDF."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from eexit.bench.contestants import Contestant, Labels, RowWindow, in_batches, library_logits
from eexit.errors import EexitError
from eexit.inputs import Input, probe_inputs
from eexit.models import MultiExitModel
from eexit.serving.engines.onnx.graphs import open_session
from eexit.serving.engines.onnx.tracing import quiet, trace_graph
from eexit.serving.engines.onnx.writing import EXAMPLE_ROWS, save

logger = logging.getLogger("eexit")

ONNX_RUNTIME, SCIKIT_LEARN = "onnxruntime", "scikit-learn"
PLAIN = {"float32": "plain float32", "int8": "plain int8"}
TF_IDF = "TF-IDF regression"
QUANTISED = ["MatMul", "Gather"]
"""What `quantize_dynamic` converts in a transformer by default. Its convolutions do not run in int8."""


def plain_onnx(full: MultiExitModel, folder: Path, threads: int) -> Iterator[tuple[str, Contestant]]:
    """By precision, the model as torch exports it and as ONNX Runtime's dynamic quantisation leaves it."""
    files = {precision: folder / f"plain_{precision}.onnx" for precision in PLAIN}
    example = full.prepare(probe_inputs(full.kind)[1:] * EXAMPLE_ROWS)
    try:
        graph = trace_graph(
            lambda batch: {"logits": library_logits(full, batch)}, example, full, full.kind != "image", {}
        )[0]
        del graph.graph.value_info[:]  # The quantiser infers the shapes again, and refuses any that differ.
        save(graph, files["float32"])
        check_takes_any_shape(graph, full.kind != "image")
    except EexitError as error:
        logger.warning("The plain model is not timed in ONNX Runtime. %s", error)
        return
    with quiet():
        quantize_dynamic(files["float32"], files["int8"], QUANTISED, weight_type=QuantType.QInt8)
    for precision, file in files.items():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Others take turns with it.
        yield precision, partial(in_session, full, open_session(file, options))


def check_takes_any_shape(graph: onnx.ModelProto, text: bool) -> None:
    """The exporter fixes an axis on which the model's own code depends."""
    if any(axis.dim_value for axis in graph.graph.input[0].type.tensor_type.shape.dim[: 1 + text]):
        raise EexitError("Its forward pass is exported for one shape of input only.")


def in_session(
    model: MultiExitModel, session: onnxruntime.InferenceSession, rows: RowWindow, size: int
) -> Labels:
    def best(part: RowWindow) -> Labels:
        batch = model.prepare(part.inputs)
        feed = {each.name: batch[each.name].numpy() for each in session.get_inputs()}
        return session.run(None, feed)[0].argmax(-1)

    return in_batches(model, best, rows, size, tokenise=True)


def as_texts(inputs: Sequence[Any]) -> list[str]:
    return [value if isinstance(value, str) else " ".join(value) for value in inputs]


def tf_idf(inputs: Sequence[Input], labels: Labels) -> Contestant | None:
    """A logistic regression on words and pairs of words, untuned. None if these rows cannot fit one."""
    model = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), LogisticRegression(C=10.0)
    )
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(as_texts(inputs), labels)
    except ValueError as error:  # The rows have one label, or no word in common.
        logger.warning("No %s is timed, since it cannot be fitted: %s", TF_IDF, error)
        return None
    model[-1].coef_ = np.asfortranarray(model[-1].coef_)  # Otherwise each call copies them.

    def predict(rows: RowWindow, size: int) -> Labels:
        texts = as_texts(rows.inputs)
        return np.concatenate([model.predict(texts[at : at + size]) for at in range(0, len(texts), size)])

    return predict
