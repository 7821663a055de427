"""Running a Hugging Face decoder or encoder-decoder, one request at a time and unpadded."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

from tenspan._core.device import as_device
from tenspan._core.dtype import as_dtype
from tenspan.testing.reference.loading import import_library, is_model, load_model

_DTYPES = ("float32", "float16", "bfloat16", "float64")


def split_rows(rows: Any, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
    """Of a decoder's logits, the prompt's and those that choose `tokens`. They share one row."""
    return rows[: len(prompt)], rows[len(prompt) - 1 :][: len(tokens)]


class Reference:
    """A model in the dtype and on the device asked for. A caller's own model is left as it is."""

    def __init__(self, model: Any, dtype: object, device: object) -> None:
        if not is_model(model):
            raise TypeError(
                f"model must be a Hugging Face name, folder or model that generates, "
                f"not a {type(model).__name__}"
            )
        self._dtype_name, where = as_dtype(dtype).name, as_device(device)
        if self._dtype_name not in _DTYPES:
            raise ValueError(f"a model runs in {', '.join(_DTYPES)}, not {self._dtype_name}")
        if where.kind not in ("cpu", "cuda"):
            raise ValueError(f"a model runs on cpu or cuda, not {where}")
        self._torch, self._transformers = import_library("torch"), import_library("transformers")
        self._device = self._torch.device(str(where))
        wanted = getattr(self._torch, self._dtype_name)
        if where.kind == "cuda" and not self._torch.cuda.is_available():
            raise ValueError("this torch finds no GPU: use device cpu, or install a CUDA build")
        if isinstance(model, str | os.PathLike):
            model = load_model(model, wanted, self._device)
        elif model.dtype != wanted or model.device != self._device:
            model = copy.deepcopy(model).to(self._device, wanted)
        self._model = model
        self.name: str = model.name_or_path

    @property
    def provenance(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "dtype": self._dtype_name,
            "torch": str(self._torch.__version__),
            "transformers": self._transformers.__version__,
        }

    def special_id(self, name: str) -> int | None:
        """Of several, the first."""
        found = getattr(self._model.generation_config, f"{name}_token_id", None)
        return next(iter(found), None) if isinstance(found, list | tuple) else found

    def require_fit(self, what: str, prompt: list[int], tokens: list[int], count: int) -> None:
        """Refuses what would index past an embedding, which on a GPU would end the process."""
        model = self._model
        if not prompt:
            raise ValueError(f"{what} has an empty prompt: give it a start token")
        size = model.get_input_embeddings().num_embeddings
        if outside := [token for token in prompt + tokens if not 0 <= token < size]:
            raise ValueError(
                f"{what} has the token {outside[0]}, and the model knows 0 to {size - 1}"
            )
        is_pair = model.config.is_encoder_decoder
        needed = max(len(prompt), count) if is_pair else len(prompt) + count - 1
        most = getattr(model.config, "max_position_embeddings", None)
        if most is not None and 0 < most < needed:
            raise ValueError(
                f"{what} needs {needed} positions, and the model has {most}: "
                "shorten the prompt or generate fewer tokens"
            )

    def logits(self, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
        """The prompt's rows (None for an encoder's), and the rows that choose `tokens`."""
        with self._running():
            if self._model.config.is_encoder_decoder:
                decoded = self._batch([self._start_id, *tokens[:-1]])
                rows = self._model(self._batch(prompt), decoder_input_ids=decoded).logits[0]
                return None, rows[: len(tokens)]
            rows = self._model(self._batch(prompt + tokens[:-1])).logits[0]
            return split_rows(rows, prompt, tokens)

    def generate(
        self, prompt: list[int], count: int, beams: int, end_id: int | None, length_penalty: float
    ) -> list[tuple[list[int], Any, Any]]:
        """Each beam's tokens, with the logits of the prompt and those that chose the tokens."""
        is_pair = self._model.config.is_encoder_decoder
        search = {
            "num_beams": beams,
            "num_return_sequences": beams,
            "length_penalty": length_penalty,
        }
        settings = self._transformers.GenerationConfig(
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=end_id,
            pad_token_id=end_id,
            decoder_start_token_id=self._start_id if is_pair else None,
            return_dict_in_generate=True,
            **(search if beams > 1 else {"output_logits": True}),
        )
        ids = self._batch(prompt)
        with self._running(settings):
            result = self._model.generate(ids, attention_mask=self._torch.ones_like(ids))
        found = []
        for tokens in result.sequences[:, 1 if is_pair else len(prompt) :].tolist():
            tokens = tokens[: tokens.index(end_id) + 1] if end_id in tokens else tokens
            if beams > 1:
                found.append((tokens, *self.logits(prompt, tokens)))
            else:
                # These very rows chose the tokens; a second pass could break a near tie otherwise.
                rows = self._torch.cat(result.logits)[: len(tokens)].to(self._model.dtype)
                found.append((tokens, self.logits(prompt, [])[0], rows))
        return found

    @property
    def _start_id(self) -> int:
        start = self.special_id("decoder_start")
        start = self.special_id("bos") if start is None else start
        if start is None:
            raise ValueError("the model's generation_config has no decoder_start_token_id")
        return start

    def _batch(self, tokens: list[int]) -> Any:
        return self._torch.tensor([tokens], device=self._device)

    @contextlib.contextmanager
    def _running(self, settings: Any = None) -> Iterator[None]:
        """No dropout, and none of the model's own settings, which `generate` would fill in."""
        model = self._model
        own_settings = model.generation_config
        training = [module for module in model.modules() if module.training]
        try:
            model.eval()
            model.generation_config = settings or own_settings
            with self._torch.no_grad():
                yield
        finally:
            model.generation_config = own_settings
            for module in training:
                module.training = True
