"""The errors that eexit raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class EexitError(ValueError):
    """Something the caller can put right. Commands print the message and no traceback."""


class NeedsFullInstall(EexitError, ImportError):
    """The small install was asked for something that only the full one does."""


ONLY_IN_FULL_INSTALL = {
    *("datasets", "jinja2", "lightning", "matplotlib", "onnx", "onnxscript", "openpyxl", "pandas"),
    *("peft", "platformdirs", "psutil", "pyarrow", "rapidfuzz", "safetensors", "scipy"),
    *("sentencepiece", "sklearn", "timm", "torch", "torchmetrics", "torchvision", "transformers", "wandb"),
}


@contextmanager
def naming_full_install(job: str) -> Iterator[None]:
    """Turn the absence of a library that the small install leaves out into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) not in ONLY_IN_FULL_INSTALL:
            raise
        raise NeedsFullInstall(
            f"{job} needs {library}, which the small install leaves out. That one serves exports, and its "
            "extra [tables] adds `eexit predict`. For the full install, run `pip install .` in a clone of "
            "eexit, in an environment of its own."
        ) from error
