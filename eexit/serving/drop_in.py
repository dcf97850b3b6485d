"""A predictor with the calls and results of transformers' classification pipelines. It needs no torch."""

import base64
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from eexit.data.frames import is_frame
from eexit.errors import EexitError
from eexit.serving.rows import Prediction, is_one_input

if TYPE_CHECKING:
    from eexit.serving.predictor import Predictor

logger = logging.getLogger("eexit")

IMAGE_TOP_K = 5
WITHOUT_EFFECT = ("truncation", "padding", "num_workers", "timeout")
"""Long texts are always cut, padding changes no score, and nothing is fetched."""
TOKENISING = ("add_special_tokens", "text_pair", "stride", "return_tensors", "is_split_into_words")
SHORTEST_BASE64 = 64
"""In characters. A shorter string is taken for a path, since no image file is so small."""

Scored = dict[str, Any]
"""A `label` and its `score`."""


class ClassificationPipeline:
    """Stands in for `transformers.pipeline("text-classification")` or `("image-classification")`.

    Args:
        predictor: What answers.
        defaults: Options for every call, as `transformers.pipeline` takes them.
    """

    def __init__(self, predictor: "Predictor", **defaults: Any) -> None:
        if predictor.certificate.kind == "language_model":
            raise EexitError(f"{predictor.folder} holds a language model. as_pipeline is for classifiers.")
        if "max_error" in predictor.certificate.details:
            logger.warning(
                "A pipeline gives every row a label, and --max_error is only about the answered rows. To "
                "keep that promise, call the predictor itself and read `answered`."
            )
        self.predictor = predictor
        self.kind = predictor.engine.kind
        self.task = "image-classification" if self.kind == "image" else "text-classification"
        id2label = dict(enumerate(predictor.labels))
        label2id = {label: number for number, label in id2label.items()}
        config = SimpleNamespace(id2label=id2label, label2id=label2id, num_labels=len(id2label))
        self.model = SimpleNamespace(config=config)
        """Only the labels, where code that uses a pipeline looks them up."""
        self.defaults = self.checked(defaults)

    def __call__(self, inputs: Any = None, **options: Any) -> Any:
        """The labels and scores of one input, a list, a data set or a generator, nested as transformers does.

        Args:
            inputs: Texts, dicts of `text` and `text_pair`, or images: PIL images, paths or base64.
            options: `top_k`, `batch_size`, and changes to when rows stop.
        """
        inputs = options.pop("images", inputs) if self.kind == "image" else inputs
        settings = self.defaults | self.checked(options)
        if isinstance(inputs, str | Mapping) or is_one_input(inputs, self.kind):
            result = next(self.results([inputs], settings))
            wrapped = self.kind != "image" and isinstance(inputs, str) and "top_k" not in options
            return [result] if wrapped else result
        if is_frame(inputs) or isinstance(inputs, os.PathLike):
            return list(self.shaped(inputs, settings))
        if isinstance(inputs, Iterator):  # A live stream is read no further ahead than one batch.
            size = settings.get("batch_size", 1)
            return self.results(inputs, {"batch_size": size, "window": size} | settings)
        if not (isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")):
            raise EexitError(f"Pass one input, a list, a data set or a generator; got {inputs!r}.")
        if isinstance(inputs, Iterable):
            return list(self.results(inputs, settings))
        # torch's data sets, such as transformers' KeyDataset, have only a length and rows by number.
        return self.results(map(inputs.__getitem__, range(len(inputs))), settings)

    predict = transform = __call__

    def checked(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options that the predictor takes. Those that would make it another model are refused."""
        options = {name: value for name, value in options.items() if name not in WITHOUT_EFFECT}
        if "return_all_scores" in options:
            raise EexitError(
                "transformers 5 has no return_all_scores. For every label's score, pass top_k=None."
            )
        if given := [name for name in TOKENISING if name in options]:
            raise EexitError(
                f"{given[0]} would change the tokens that were calibrated. Leave it out, and give a pair as "
                'a dict of "text" and "text_pair".'
            )
        check_as_calibrated(
            self.predictor, options.pop("function_to_apply", None), options.pop("max_length", None)
        )
        unset = ("batch_size", "top_k") if self.kind == "image" else ("batch_size",)
        return {name: value for name, value in options.items() if not (name in unset and value is None)}

    def results(self, rows: Any, settings: dict[str, Any]) -> Iterator[Scored | list[Scored]]:
        as_row = image_row if self.kind == "image" else text_row
        return self.shaped(map(as_row, rows), settings)

    def shaped(self, rows: Any, settings: dict[str, Any]) -> Iterator[Scored | list[Scored]]:
        """For each row a list of the best labels, or for a text with no `top_k` the best one alone."""
        listed = self.kind == "image" or "top_k" in settings
        top_k = settings.get("top_k", IMAGE_TOP_K if listed else 1)
        predictions = self.predictor.predictions(rows, **settings | {"top_k": top_k})
        ranks = (ranked(each)[:top_k] for each in predictions)
        return ranks if listed else (labels[0] for labels in ranks)


def check_as_calibrated(predictor: "Predictor", function_to_apply: Any, max_length: int | None) -> None:
    """Refuse these options of a pipeline, unless they say what the predictor does anyway."""
    function = function_to_apply or "softmax"
    if str(getattr(function, "value", function)).lower() not in ("softmax", "default"):
        raise EexitError(f"function_to_apply must be softmax, since exits give no {function!r} scores.")
    if max_length not in (None, own := predictor.engine.max_length):
        raise EexitError(
            f"max_length is {own} for this predictor, as when it was calibrated; got {max_length}."
        )


def ranked(prediction: Prediction) -> list[Scored]:
    """The predictor's own label first, since the certificate is about it, and then the others by score."""
    scores = {prediction.label: prediction.score} | prediction.scores
    return [{"label": label, "score": score} for label, score in scores.items()]


def text_row(value: Any) -> Any:
    """A text or a pair, from the forms that a pipeline takes. The predictor refuses what is neither."""
    if isinstance(value, Mapping) and "text" in value and value.keys() <= {"text", "text_pair"}:
        return value["text"] if value.get("text_pair") is None else (value["text"], value["text_pair"])
    is_nested_pair = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
    return value[0] if is_nested_pair else value


def image_row(value: Any) -> Any:
    """An image's bytes if it is given in base64. An error takes a bad row's place, as a reader's does."""
    if not isinstance(value, str) or os.path.isfile(value):  # noqa: PTH113  Path's fails on a long name.
        return value
    if value.startswith(("http://", "https://")):
        return EexitError(f"{value} is a link, and a predictor fetches nothing. Pass the image or its bytes.")
    encoded = value.partition(",")[2] if value.startswith("data:image/") else value
    if len(encoded) >= SHORTEST_BASE64:
        with suppress(ValueError):
            return base64.b64decode("".join(encoded.split()), validate=True)
    return value
