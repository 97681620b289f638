"""Text to tokens and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from examples.decode.checkpoint import Checkpoint, CheckpointError, read_json


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.folder
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing more exact.
            raise CheckpointError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from error
        self._settings, generation = (
            read_json(path) if path.exists() else {}
            for path in (folder / "tokenizer_config.json", folder / "generation_config.json")
        )
        separate = folder / "chat_template.jinja"
        self._template = (
            separate.read_text("utf-8") if separate.exists() else self._settings.get("chat_template")
        )
        ends = generation.get("eos_token_id", checkpoint.config.get("eos_token_id"))
        self.stop_tokens: set[int] = set(ends if isinstance(ends, list) else [] if ends is None else [ends])

    def encode(self, prompt: str, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's message in the model's template, if it has one."""
        if not (chat and self._template):
            return list(self._tokenizer.encode(prompt).ids)
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token")
        }
        templates = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            text = templates.from_string(self._template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                strftime_now=datetime.now().strftime,
                **special,
            )
        except (TemplateError, TypeError) as error:
            raise CheckpointError(f"the chat template failed ({error}); --raw does without it") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """Each token's text. A character that spans tokens comes with the last of them."""
        stream = DecodeStream(skip_special_tokens=True)
        return (stream.step(self._tokenizer, token) or "" for token in tokens)
