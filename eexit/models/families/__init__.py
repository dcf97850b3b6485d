"""The one table of the families of transformers models, for classification and for generation.

A model of a type that is not listed is tried as a relative of each family whose layout it has.
"""

from collections.abc import Iterable

from eexit.models.families import causal, encoders, images
from eexit.models.families.layout import Family

FAMILIES: dict[str, Family] = {
    "bert": encoders.BERT,
    "distilbert": encoders.DISTILBERT,
    "roberta": encoders.ROBERTA,
    "xlm-roberta": encoders.ROBERTA,
    "electra": encoders.ELECTRA,
    "mpnet": encoders.MPNET,
    "deberta": encoders.DEBERTA,
    "deberta-v2": encoders.DEBERTA,
    "modernbert": encoders.MODERNBERT,
    "gpt2": causal.GPT2,
    "gpt_neox": causal.GPT_NEOX,
    "llama": causal.LLAMA,
    "qwen2": causal.QWEN,
    "qwen3": causal.QWEN,
    "vit": images.VIT,
    "dinov2": images.DINOV2,
    "clip": images.CLIP,
    "clip_vision_model": images.CLIP,
    "siglip": images.SIGLIP,
    "siglip_vision_model": images.SIGLIP,
    "resnet": images.RESNET,
    "convnext": images.CONVNEXT,
    "swin": images.SWIN,
}
"""By the `model_type` of a config.json."""


def titles(families: Iterable[Family]) -> str:
    return ", ".join(dict.fromkeys(family.title for family in families))


def listed_type(family: Family) -> str:
    """The family's first key in the table. A run records it for a relative."""
    return next(name for name, each in FAMILIES.items() if each == family)


__all__ = ["FAMILIES", "Family", "listed_type", "titles"]
