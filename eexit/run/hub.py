"""Fetching a run or an export from the Hugging Face Hub, by an address hf://owner/name. It needs no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from eexit.errors import EexitError
from eexit.run.certificate import CERTIFICATE, DIAGNOSTICS, METRICS, read_certificate, without_evidence

SCHEME = "hf://"
ADDRESS = re.compile(SCHEME + r"([\w.-]+/[\w.-]+)(?:@(\S+?))?/?")
FILE_NAME = re.compile(r"\w[\w.-]*")


def is_hub_address(value: str | os.PathLike[str]) -> bool:
    """Only a string can be one. Any other value is a path, and never leads to the network."""
    return isinstance(value, str) and value.startswith(SCHEME)


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None
    """A branch, a tag or a commit."""

    @classmethod
    def parse(cls, address: str) -> Self:
        if not (found := ADDRESS.fullmatch(str(address))):
            raise EexitError(f"{address} is not of the form hf://owner/name or hf://owner/name@revision.")
        return cls(found[1], found[2])


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Give the hub client's errors as one message. Their classes differ between its HTTP libraries."""
    try:
        yield
    except EexitError:
        raise
    except Exception as error:
        raise EexitError(f"{failure}: {str(error).strip() or type(error).__name__}") from error


def serving_folder(source: str | os.PathLike[str]) -> Path:
    """The folder that a path or a hub address stands for."""
    return download(str(source)) if is_hub_address(source) else Path(source).expanduser()


def download(address: str) -> Path:
    """The folder, in the hub's cache, with the files that serving reads. They are all of one commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    source = HubAddress.parse(address)
    with explained(f"{address} cannot be fetched"):
        try:
            folder = Path(hf_hub_download(source.repository, CERTIFICATE, revision=source.revision)).parent
        except RemoteEntryNotFoundError:
            raise EexitError(f"{address} is not a run or an export: it has no {CERTIFICATE}.") from None
        commit = folder.name
        for name in without_evidence(read_certificate(folder).fingerprints.keys() - {"certificate"}):
            if not FILE_NAME.fullmatch(name):
                raise EexitError(f"The certificate of {address} names {name!r}, which is no file of a run.")
            hf_hub_download(source.repository, name, revision=commit)
        for name in (METRICS, DIAGNOSTICS):  # Only the run's summary reads them.
            with suppress(EntryNotFoundError):
                hf_hub_download(source.repository, name, revision=commit)
    return folder
