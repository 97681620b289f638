"""The plugin's hook, which imports transformers' models only once the program has."""

from __future__ import annotations

import sys
from typing import Any

from infinirt_core.plugin import hookimpl

interface_version = (1, 3)


@hookimpl
def graphed_type(function: Any) -> type | None:
    if _is_instance(function, "sentence_transformers", "SentenceTransformer", "CrossEncoder"):
        from infinirt_transformers.sentences import GraphedSentenceModel

        return GraphedSentenceModel
    model = function.get_base_model() if _is_instance(function, "peft", "PeftModel") else function
    if not _is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    if _is_instance(model, "transformers.generation.utils", "GenerationMixin"):
        from infinirt_transformers.generate import GraphedGenerator

        return GraphedGenerator
    from infinirt_transformers.model import GraphedModel

    return GraphedModel


def _is_instance(value: object, module: str, *names: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))
