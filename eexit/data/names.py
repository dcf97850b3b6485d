"""What columns are usually called. Every name here is in folded form."""

import re

from eexit.data.tables import fold

LABELS = frozenset({"label", "labels", "class", "target", "category", "intent", "sentiment", "topic", "y"})
TEXTS = frozenset(
    {"text", "sentence", "review", "comment", "content", "document", "message", "query", "tweet", "utterance"}
)
IMAGES = frozenset({"image", "img", "image_path", "file", "file_name", "filename", "path"})
PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)


def is_label(column: str) -> bool:
    return fold(column) in LABELS or bool(re.fullmatch(r"\w+_label|label_\w+", fold(column)))


def is_index(column: str) -> bool:
    return bool(re.fullmatch(r"(.*[_ ])?(id|idx|index|uid|guid)|#|row|unnamed: \d+|__\w+__", fold(column)))


def is_text(column: str) -> bool:
    return fold(column) in TEXTS or any(fold(column) in pair for pair in PAIRS)


def is_usual(column: str) -> bool:
    return is_text(column) or is_label(column) or fold(column) in IMAGES


def unwrap_label(label: str) -> str:
    """The label in a one-item list that was saved as text, such as ['cat']. Any other label is unchanged."""
    single = re.fullmatch(r"""\s*\[(?:'([^'\\]+)'|"([^"\\]+)"|(-?\d+))\]\s*""", label)
    return single[single.lastindex or 0] if single else label
