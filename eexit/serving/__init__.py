"""Serving: one predictor and one scheduler, over engines. Only the torch engines import torch."""
