"""The label list, and each row's position in it."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from eexit.conformal.scores import UNSEEN
from eexit.data.columns import unwrap_label
from eexit.data.tables import fold, listed
from eexit.errors import EexitError

_LIST = re.compile(r"""\[(['"].*['"]|\d[\d, ]*)?\]|\{"choices": *\[.*""")
"""A list of no label or of several, as pandas, JSON or Label Studio writes it into a cell."""


def label_key(label: str) -> str:
    """Equal for spellings of one label. Exports turn +1 into 1 and 1 into 1.0, but 01 stays 01."""
    return re.sub(r"^\+?(-?\d+)(?:\.0)?$", r"\1", fold(unicodedata.normalize("NFKC", unwrap_label(label))))


def joined_labels(labels: Collection[str], column: str) -> set[str]:
    """Of these label keys, those that are lists: written as one, or joined from other labels.

    A name such as "tench, Tinca tinca" is none, since its parts are not labels.
    """
    separators = r"[,#/+\s]" if fold(column) in ("labels", "tags", "classes", "categories") else "[,#/+]"
    parts = {label: _parts(label, "[;|]") for label in labels}
    uses = Counter(part for own in parts.values() for part in own)
    joined = {label for label in labels if _LIST.fullmatch(label)}
    for label, own in parts.items():
        if len(own) > 1 and (any(part in labels for part in own) or all(uses[part] > 1 for part in own)):
            joined.add(label)
        if len(own := _parts(label, separators)) > 1 and all(part in labels for part in own):
            joined.add(label)
    return joined


def _parts(label: str, separators: str) -> set[str]:
    return {part.strip() for part in re.split(separators, label)} - {""}


def unlabelled_marks(labels: set[str], known: Collection[str]) -> set[str]:
    """Of these label keys, -1 and "-" unless they are classes: `known` ones, or part of a signed scale."""
    marks = labels & {"-1", "-"}
    if known:
        return marks.difference(known)
    others = labels - marks
    signed = others <= {"0", "1"} or any(label == "+" or re.fullmatch(r"-[\d.]+", label) for label in others)
    return set() if signed else marks


def build_label_list(labels: Sequence[str], schema: Sequence[str]) -> tuple[str, ...]:
    """The schema's names in their order, then the other labels, each in its commonest spelling."""
    known = set(map(label_key, schema))
    spellings: dict[str, str] = {}
    for label, _ in sorted(Counter(map(str.strip, labels)).items(), key=lambda item: (-item[1], item[0])):
        if (key := label_key(label)) not in known:
            spellings.setdefault(key, label)
    return (*dict.fromkeys(schema), *sorted(spellings.values(), key=_natural))


def _natural(label: str) -> tuple[float, list[tuple[int, str]], str]:
    """Numbers by value, then words, with "class 2" before "class 10"."""
    value = float(label) if re.fullmatch(r"[-+]?\d+(\.\d+)?", label) else float("inf")
    parts = [part.lstrip("0") if part.isdecimal() else part for part in re.split(r"(\d+)", fold(label))]
    return value, [(len(part) * (index % 2), part) for index, part in enumerate(parts)], label


def positions_of(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Each distinct label's position in `names`, or `UNSEEN`."""
    exact = {name: position for position, name in enumerate(names)}
    alike = defaultdict(list)
    for name in names:
        alike[label_key(name)].append(name)
    positions = {}
    for label in dict.fromkeys(labels):
        found = [label] if label in exact else alike[label_key(label)]
        if len(found) > 1:
            raise EexitError(f"The label {label!r} could be any of {listed(found)}. Spell it exactly.")
        positions[label] = exact[found[0]] if found else UNSEEN
    return positions


def ids_to_names(labels: list[str], names: Sequence[str], origin: str) -> tuple[list[str], list[str]]:
    """Labels from a file with no schema, for data whose schema numbers its names. Also any notice."""
    by_name = positions_of(labels, names)
    ids = {str(position): position for position in range(len(names))}
    by_id = {label: ids.get(label_key(label), UNSEEN) for label in by_name}
    differing = [label for label in by_name if by_id[label] not in (UNSEEN, by_name[label])]
    all_ids, all_names = UNSEEN not in by_id.values(), UNSEEN not in by_name.values()
    if not differing or (all_names and not all_ids):
        return labels, []
    if not all_ids or set(by_name.values()) != {UNSEEN}:
        raise EexitError(
            f"{origin}: the labels {listed(sorted(by_name, key=_natural))} could be names or "
            f"ids. The names are {listed(names)}, with ids from 0 to {len(names) - 1}. Use only the names; "
            "if those are numbers too, save the file as Parquet with a ClassLabel column."
        )
    notice = f"{origin}: the labels were read as ids, counting from 0, of {listed(names, 4)}."
    return [names[by_id[label]] for label in labels], [notice]


def encode_labels(
    labels: Sequence[str], names: Sequence[str], role: str, needed: bool = True
) -> tuple[Tensor, list[str]]:
    """[rows] positions in `names`, and notices of labels that were merged or are unknown."""
    positions, notices = positions_of(labels, names), []
    merged = sorted(label for label, at in positions.items() if at != UNSEEN and label != names[at])
    if merged:
        meant = dict.fromkeys(names[positions[label]] for label in merged)
        notices.append(f"The {role} labels {listed(merged)} were read as {listed(meant)}.")
    encoded = torch.tensor([positions[label] for label in labels], dtype=torch.int64)
    unseen = sorted(label for label, at in positions.items() if label and at == UNSEEN)
    if unseen and not needed:
        notices.append(f"Rows with a label that the model lacks count as unlabelled: {listed(unseen)}.")
    elif unseen:
        notices.append(
            f"{int((encoded == UNSEEN).sum()):,} of {len(labels):,} {role} rows have a label that the model "
            f"does not know, and count as misses: {listed(unseen)}."
        )
    return encoded, notices
