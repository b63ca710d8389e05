"""What the ranks would each spend seconds importing."""

import gc
import os
import sys

for name in os.environ.get("BLOCKED_IMPORTS", "").split():
    sys.modules[name] = None

import torch._refs  # noqa: E402, F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

import tests.support.runs  # noqa: E402, F401

get_checkpoint_conversion_mapping("llama")  # builds a table
gc.freeze()
