"""Hugging Face's ``Trainer`` with a recipe. Importing this package imports transformers."""

from corral.huggingface.trainer import Trainer

__all__ = ["Trainer"]
