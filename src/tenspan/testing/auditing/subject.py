"""The model that an engine claims to serve: its reference, its tokenizer and its precision."""

import functools
import os
from typing import Any

from tenspan.io.opened import quoted
from tenspan.testing.precisions import PRECISIONS
from tenspan.testing.reference.consistency import require_sound_pass
from tenspan.testing.reference.libraries import import_transformers
from tenspan.testing.reference.loading import load_tokenizer
from tenspan.testing.reference.model import Reference, is_model
from tenspan.testing.servers import ServerInfo

_VOCABULARY_PADDING = 1024  # Engines pad an embedding table, or leave its padding out.


class Subject:
    """The weights are loaded on first use, so that a wrong URL is reported at once."""

    def __init__(
        self, model: Any, tokenizer: Any, device: object, trust_remote_code: bool = False
    ) -> None:
        if not is_model(model):
            raise TypeError(
                "model must be a Hugging Face name, folder or model that generates, "
                f"not a {type(model).__name__}"
            )
        import_transformers()
        self._model, self.device, self._trusts = model, device, trust_remote_code
        self._is_named = isinstance(model, str | os.PathLike)
        self.name: str = os.fspath(model) if self._is_named else model.name_or_path
        self.tokenizer, self.tokenizer_error = tokenizer, "the model has no tokenizer"
        if tokenizer is None and self.name:
            try:
                self.tokenizer = load_tokenizer(self.name, trust_remote_code)
            except (OSError, ValueError) as error:  # Most probes need only ids.
                self.tokenizer_error = str(error)

    @functools.cached_property
    def reference(self) -> Reference:
        reference = Reference(self._model, "float32", self.device, self._trusts)
        if reference.has_encoder:
            raise ValueError("audit needs a decoder: check an encoder-decoder with verify")
        if not reference.is_unrounded:
            raise ValueError(
                "the reference must be unquantised: pass the model that this one was made from, "
                "and the server's precision"
            )
        require_sound_pass(reference)
        return reference

    @property
    def precision(self) -> str:
        """That of the checkpoint, which loading it in float32 would hide."""
        if self._is_named:
            load = import_transformers().AutoConfig.from_pretrained
            config = load(self.name, trust_remote_code=self._trusts)
            if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "fp8":
                return "fp8"
            dtype = config.dtype or config.get_text_config().dtype
        else:
            dtype = self._model.dtype
        names = (name for name, each in PRECISIONS.items() if f"torch.{each.dtype}" == str(dtype))
        return next(names, "fp32")

    @property
    def has_soft_cap(self) -> bool:
        config = self.reference.module.config.get_text_config()
        return bool(getattr(config, "final_logit_softcapping", None))

    def ids_of(self, role: str) -> list[int]:
        """Those for "bos", "eos" or "pad". A config may name ids that the model does not have."""
        return self._known(self.reference.special_ids(role))

    @property
    def end_ids(self) -> list[int]:
        return self.ids_of("eos")

    @functools.cached_property
    def special_ids(self) -> set[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        own = (token for role in ("bos", "eos", "pad") for token in self.ids_of(role))
        return {*own, *self._known([*getattr(self.tokenizer, "all_special_ids", ()), *added])}

    def _known(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self.reference.vocab_size]

    def token(self, token: int) -> str:
        """A token in words."""
        if self.tokenizer is None or not 0 <= token < len(self.tokenizer):
            return str(token)
        return f"{self.tokenizer.decode([token])!r} ({token})"

    def text(self, tokens: list[int]) -> str:
        """Several tokens in words."""
        if self.tokenizer is None or not all(0 <= token < len(self.tokenizer) for token in tokens):
            return str(tokens)
        return repr(self.tokenizer.decode(tokens))

    def require_vocabulary(self, info: ServerInfo, tokens: list[int]) -> None:
        """`tokens` are some that the server gave."""
        size = self.reference.vocab_size
        if info.vocab_size is not None and abs(info.vocab_size - size) > _VOCABULARY_PADDING:
            found = f"it has {info.vocab_size:,} tokens"
        elif outside := [token for token in tokens if not 0 <= token < size]:
            found = f"it gave the token {outside[0]}"
        else:
            return
        raise ValueError(
            f"the server has another model or vocabulary: {found}, and "
            f"{self.name or 'the model'} knows 0 to {size - 1}. It calls its model "
            f"{quoted(info.model)}: pass that model's original checkpoint"
        )
