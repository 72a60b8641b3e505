"""The search for a model that starts from pretrained weights."""
