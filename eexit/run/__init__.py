"""The folder on disk, and the kinds of thing that it can hold. This module needs no torch."""

import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from eexit.errors import EexitError, naming_full_install

KindName = Literal["classifier", "language_model", "logits", "export"]
DEFAULT_ENGINE = "eager"
"""The engine that runs every model and rule on every device."""


@dataclass(frozen=True)
class Kind:
    """What handles one kind of folder. The code is named, so that only what a job needs is imported."""

    title: str
    options: tuple[str, ...]
    """Those that it takes, of the options that only some kinds take."""
    task: str
    """Its `Task`, through which the pipeline fits, recalibrates and evaluates it."""
    predictor: str
    """The function that loads it for serving."""
    sections: str = "eexit.report.sections:KindSections"
    """What it adds to the summary and the report."""

    def code(self, part: Literal["task", "predictor", "sections"]) -> Any:
        with naming_full_install("A run, unlike its export (`eexit export`),"):
            return pkgutil.resolve_name(getattr(self, part))

    def check_options(self, **options: Any) -> None:
        """Refuse the options that were given, and that this kind does not take."""
        for name, value in options.items():
            if value and value not in (DEFAULT_ENGINE, "auto") and name not in self.options:
                raise EexitError(f"{self.title} does not take the option {name}. Leave it out.")


CLASSIFIER = Kind(
    "A classifier",
    ("engine", "engines", "backbone", "device"),
    "eexit.tasks.classification:Classification",
    "eexit.serving.engines.choice:load_classifier",
)
KINDS: dict[KindName, Kind] = {
    "classifier": CLASSIFIER,
    "logits": CLASSIFIER,
    "language_model": Kind(
        "A language model",
        ("generation", "device"),
        "eexit.tasks.language.task:LanguageModelling",
        "eexit.tasks.language.serving:load_language_model",
        "eexit.tasks.language.report:LanguageSections",
    ),
    "export": Kind(
        "An export",
        ("backbone",),
        "eexit.tasks.classification.exported:ExportedClassification",
        "eexit.serving.engines.onnx:load_export",
    ),
}
