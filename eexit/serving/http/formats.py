"""The three wire formats: what each request holds, and the shape of its reply.

`TeiRequest` follows docs/openapi.json of text-embeddings-inference. `InferenceRequest` follows the text and
image classification tasks of Hugging Face's inference API.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from eexit.errors import EexitError
from eexit.inputs import InputKind
from eexit.serving.drop_in import IMAGE_TOP_K, check_as_calibrated, ranked
from eexit.serving.engines import TOP_K
from eexit.serving.http.settings import ErrorType, Refusal
from eexit.serving.predictor import Predictor
from eexit.serving.rows import Prediction, is_one_input

BELOW_ONE = 1 - 2**-24
"""The greatest float32 that is below 1."""
VALUES_PER_ROW, VALUES_BESIDES = 4, 64
JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)


class Scored(BaseModel):
    label: str
    score: float


class Failure(BaseModel):
    error: str
    error_type: ErrorType


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Query(Strict):
    """A request in any of the formats."""

    forms: ClassVar[str]
    """What `inputs` may be, for messages."""
    inputs: Any

    @classmethod
    def parse(cls, body: bytes, kind: InputKind, max_rows: int) -> Self:
        """The body is JSON whatever its Content-Type says, or else the file of one image."""
        if kind == "image" and not body[:64].lstrip().startswith(b"{"):
            return cls.model_construct(inputs=body)
        too_many = Refusal(413, f"The request holds more than {max_rows:,} rows, which is the limit.")
        if has_more_values(body, VALUES_PER_ROW * max_rows + VALUES_BESIDES):
            raise too_many
        try:
            query = cls.model_validate(json_object(body))
        except ValidationError as error:
            raise EexitError(cls.explain(error)) from None
        if len(query.rows(kind)) > max_rows:
            raise too_many
        return query

    @classmethod
    def explain(cls, error: ValidationError) -> str:
        problem = error.errors(include_input=False)[0]
        if problem["loc"][0] == "inputs":
            return f"inputs must be {cls.forms}."
        return f"{'.'.join(map(str, problem['loc'][:2]))[:100]}: {problem['msg']}."

    def is_batch(self, kind: InputKind) -> bool:
        return isinstance(self.inputs, list) and not is_one_input(self.inputs, kind)

    def rows(self, kind: InputKind) -> list[Any]:
        return [plain_row(each) for each in (self.inputs if self.is_batch(kind) else [self.inputs])]

    def check(self, predictor: Predictor) -> None:
        """Refuse options that would make it another predictor than the certified one."""

    def refuses_cutting(self, predictor: Predictor) -> str | None:
        """Why a text that is too long must be refused, where it would otherwise be cut."""
        return None

    def asked_budget(self) -> int | None:
        return None

    def row_groups(self) -> list[str] | None:
        return None

    @abstractmethod
    def reply(self, predictions: Sequence[Prediction], kind: InputKind, unanswered_label: str) -> Any: ...


def has_more_values(body: bytes, most: int) -> bool:
    """Count the commas outside strings. Parsing a million values would hold up every other request."""
    return body.count(b",") > most and JSON_STRING.sub(b"", body, count=2 * most + 2).count(b",") > most


def json_object(body: bytes) -> dict[str, Any]:
    try:
        given = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise EexitError(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise EexitError('The body must be a JSON object, such as {"inputs": "a text"}.')
    return given


class TextPair(Strict):
    text: str
    text_pair: str | None = None


Texts = Annotated[list[str], Field(min_length=1, max_length=2)]
"""One text in a list, or a pair."""
Inputs = str | TextPair | Annotated[list[str | TextPair | Texts], Field(min_length=1)]
INPUTS = 'a text, {"text": ..., "text_pair": ...} or an image in base64, or a list of those'


def plain_row(value: Any) -> Any:
    if isinstance(value, TextPair):
        return value.text if value.text_pair is None else [value.text, value.text_pair]
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def is_answered(prediction: Prediction) -> bool:
    """An export of format 1 cannot tell, and there the set alone decides."""
    return len(prediction.set) == 1 if prediction.answered is None else prediction.answered


def scored(prediction: Prediction, unanswered_label: str, top_k: int | None = None) -> list[dict[str, Any]]:
    """The row's labels. If it is unanswered, the reserved one leads, also for a client that sorts them."""
    labels = ranked(prediction)[:top_k]
    if is_answered(prediction):
        return labels
    guesses = [each | {"score": min(each["score"], BELOW_ONE)} for each in labels]
    return [{"label": unanswered_label, "score": 1.0}, *guesses][:top_k]


class TeiRequest(Query):
    """A flat list of two strings is one pair. A batch is a list of lists."""

    forms = 'a string, a pair ["a", "b"], or a batch [["a"], ["b"]] of strings or pairs'
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": "my card has not arrived"}]})

    inputs: str | Texts | Annotated[list[Texts], Field(min_length=1)]
    truncate: bool | None = Field(None, description="If false, a text that is too long is refused, not cut.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    raw_scores: bool = Field(False, description="Must be false, since exits give probabilities.")

    def is_batch(self, kind: InputKind) -> bool:
        return isinstance(self.inputs, list) and isinstance(self.inputs[0], list)

    def check(self, predictor: Predictor) -> None:
        kind = predictor.engine.kind
        if self.raw_scores:
            raise EexitError("raw_scores must be false, since exits give probabilities.")
        if kind != "text_pair" and not self.is_batch(kind) and isinstance(self.rows(kind)[0], list):
            raise EexitError(
                'A flat list of two strings is one pair, which this model does not take. Send [["a"], ["b"]].'
            )

    def refuses_cutting(self, predictor: Predictor) -> str | None:
        if self.truncate is False:
            return "truncate is false"
        spec, side = predictor.engine.text_spec, self.truncation_direction
        if spec and side and side.lower() != spec.truncation_side:
            return f"the predictor was calibrated on texts that are cut on the {spec.truncation_side}"
        return None

    def reply(self, predictions: Sequence[Prediction], kind: InputKind, unanswered_label: str) -> Any:
        rows = [scored(each, unanswered_label) for each in predictions]
        return rows if self.is_batch(kind) else rows[0]


class Parameters(Strict):
    top_k: PositiveInt | None = Field(None, description="By default all labels of a text, and 5 of an image.")
    function_to_apply: str | None = Field(None, description="Only softmax.", max_length=20)
    max_length: int | None = Field(None, description="Only the length that was calibrated.")


class InferenceRequest(Query):
    """A flat list of strings is a batch, unless the model takes pairs."""

    forms = INPUTS
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": "my card has not arrived"}]})

    inputs: Inputs
    parameters: Parameters | None = None

    def check(self, predictor: Predictor) -> None:
        if self.parameters:
            check_as_calibrated(predictor, self.parameters.function_to_apply, self.parameters.max_length)

    def reply(self, predictions: Sequence[Prediction], kind: InputKind, unanswered_label: str) -> Any:
        """One text's labels are in a list of their own, and one image's are not."""
        top_k = (self.parameters and self.parameters.top_k) or (IMAGE_TOP_K if kind == "image" else None)
        rows = [scored(each, unanswered_label, top_k) for each in predictions]
        return rows[0] if kind == "image" and not self.is_batch(kind) else rows


class PredictionsRequest(Query):
    """One input gives one prediction, and a list gives a list."""

    forms = INPUTS
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"inputs": ["my card has not arrived"]}]}
    )

    inputs: Inputs
    budget: PositiveInt | None = Field(None, description="Stop at sets of at most this many labels.")
    top_k: PositiveInt | None = Field(TOP_K, description="Scores besides the set's members. Null gives all.")
    groups: Annotated[list[str], Field(fail_fast=True)] | None = Field(None, description="One an input.")

    def asked_budget(self) -> int | None:
        return self.budget

    def row_groups(self) -> list[str] | None:
        return self.groups

    def reply(self, predictions: Sequence[Prediction], kind: InputKind, unanswered_label: str) -> Any:
        rows = [vars(each) | {"scores": best_scores(each, self.top_k)} for each in predictions]
        return rows if self.is_batch(kind) else rows[0]


def best_scores(prediction: Prediction, top_k: int | None) -> dict[str, float]:
    """Of all the scores, those that a call with this `top_k` gives."""
    if top_k is None or top_k >= len(prediction.scores):
        return prediction.scores
    needed, ranks = {prediction.label, *prediction.set}, enumerate(prediction.scores.items())
    return {label: score for rank, (label, score) in ranks if rank < top_k or label in needed}
