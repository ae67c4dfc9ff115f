"""Errors, configuration, files, registries, compilation and the device mesh."""

import os

# Transformers warns that its models need PyTorch. This package uses only its tokenizers and configs.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
