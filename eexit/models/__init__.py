"""Backbones as lists of stages, exit heads, and their costs."""

from eexit.models.backbone import Backbone, Batch, Hidden, ModelSettings
from eexit.models.model import MultiExitModel

__all__ = ["Backbone", "Batch", "Hidden", "ModelSettings", "MultiExitModel"]
