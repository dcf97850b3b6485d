"""Signs that rows are not independent: near-copies of train rows, and columns that look like clusters."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from rapidfuzz.distance import Indel
from sklearn.feature_extraction.text import HashingVectorizer

from eexit.data.cells import is_missing
from eexit.data.tables import DataTable
from eexit.inputs import Input, open_image

CHECKED_ROWS, TRAIN_TEXTS, TRAIN_IMAGES, TEXTS_AT_ONCE = 300, 100_000, 10_000, 10_000
WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")
"""In scripts without spaces, each character is a word."""
COMPARED_CHARACTERS = 600
SAME_WORDS = 0.8
"""Two texts are near-copies if this share of their words is in both, in the same order."""
NEIGHBOURS, NEAR_IMAGE = 12, 0.35
"""An image is a near-copy if its nearest train image is within this share of the distance to its twelfth."""
MANY_NEAR = 0.1
SCANNED_ROWS = 20_000
NAMES_AN_OWNER = re.compile(
    r"(^|[\W_])id$|user|customer|client|patient|subject|author|account|session|thread|ticket|doc|speaker",
    re.I,
)


def near_copy_warning(calibration: Sequence[Input], train: Sequence[Input], unit: str = "rows") -> str | None:
    """A warning if many calibration inputs nearly equal a train input. Both are in random order."""
    checked = calibration[:CHECKED_ROWS]
    if not checked or len(train) <= NEIGHBOURS:
        return None
    is_text = isinstance(checked[0], str | tuple)
    count = (
        near_texts(checked, train[:TRAIN_TEXTS]) if is_text else near_images(checked, train[:TRAIN_IMAGES])
    )
    if count < max(3, MANY_NEAR * len(checked)):
        return None
    return (
        f"{count} of {len(checked)} calibration {unit} that were checked are near-copies of train {unit}. "
        f"Unless new {unit} resemble those as closely, this certificate is too hopeful. If such {unit} share "
        "a customer, thread or document, name that with --data.cluster_column."
    )


def words_of(value: Input) -> list[str]:
    texts = value if isinstance(value, tuple) else [str(value)]
    return [word for text in texts for word in WORD.findall(text[:COMPARED_CHARACTERS].casefold())]


def near_texts(checked: Sequence[Input], train: Sequence[Input]) -> int:
    """Shared pairs of words propose a few train texts for each, and the edit distance decides."""
    vectors = HashingVectorizer(
        tokenizer=words_of,
        preprocessor=lambda value: value,
        token_pattern=None,
        ngram_range=(1, 2),
        binary=True,
    )
    own, found = vectors.transform(checked), set()
    for start in range(0, len(train), TEXTS_AT_ONCE):
        some = train[start : start + TEXTS_AT_ONCE]
        nearest = (
            torch.from_numpy((own @ vectors.transform(some).T).toarray()).topk(min(3, len(some))).indices
        )
        for row, others in enumerate(nearest.tolist()):
            words = words_of(checked[row])
            if any(
                Indel.normalized_similarity(words, words_of(some[other])) >= SAME_WORDS for other in others
            ):
                found.add(row)
    return len(found)


def near_images(checked: Sequence[Input], train: Sequence[Input]) -> int:
    def thumbnails(images: Sequence[Input]) -> torch.Tensor:
        small = [open_image(image).resize((12, 12)) for image in images if not isinstance(image, str | tuple)]
        return torch.from_numpy(np.array(small, dtype=np.float32)).flatten(1)

    distances = torch.cdist(thumbnails(checked), thumbnails(train)).topk(NEIGHBOURS, largest=False).values
    return int((distances[:, 0] < NEAR_IMAGE * distances[:, -1]).sum())


def cluster_like(table: DataTable, columns: Sequence[str]) -> list[str]:
    """Those of these columns whose values tie a few rows each together, as a customer's number does."""
    found = []
    for name in (name for name in columns if table.kinds[name] != "image"):
        cells = table.cells(name, range(min(len(table), SCANNED_ROWS)))
        counts = Counter(str(cell) for cell in cells if not is_missing(cell))
        repeated = sum(count for count in counts.values() if count > 1)
        least = 5 if NAMES_AN_OWNER.search(name) else max(20, len(cells) // 20)
        if len(counts) >= least and repeated >= len(cells) / 4:
            found.append(name)
    return found
