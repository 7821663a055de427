"""Running a Hugging Face decoder or encoder-decoder for its logits and its own output."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenspan._core.device import as_device
from tenspan._core.dtype import as_dtype
from tenspan.testing.reference.borrowing import borrowed
from tenspan.testing.reference.computed import unrounded_frequencies
from tenspan.testing.reference.libraries import import_torch, import_transformers
from tenspan.testing.reference.loading import load_model
from tenspan.testing.reference.positions import lengths_of
from tenspan.testing.reference.precision import DTYPES, converted, full_precision


def is_model(model: object) -> bool:
    return isinstance(model, str | os.PathLike) or hasattr(model, "generation_config")


def split_rows(rows: Any, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
    """Splits a decoder's logits into the prompt's and those that choose `tokens`.

    The prompt's last row is in both.
    """
    return rows[: len(prompt)], rows[len(prompt) - 1 :][: len(tokens)]


class Reference:
    """A model in the dtype and on the device asked for. A caller's own model is left as it is."""

    def __init__(
        self, model: Any, dtype: object, device: object, trust_remote_code: bool = False
    ) -> None:
        if not is_model(model):
            raise TypeError(
                f"model must be a Hugging Face name, folder or model that generates, "
                f"not a {type(model).__name__}"
            )
        self._torch, self._transformers = import_torch(), import_transformers()
        is_spread = device == "auto" and self._torch.cuda.is_available()
        where = as_device(("cuda" if is_spread else "cpu") if device == "auto" else device)
        self._dtype_name = as_dtype(dtype).name
        if self._dtype_name not in DTYPES:
            raise ValueError(f"a model runs in {', '.join(DTYPES)}, not {self._dtype_name}")
        if where.kind not in ("cpu", "cuda"):
            raise ValueError(f"a model runs on cpu or cuda, not {where}")
        self.device = self._torch.device(str(where))
        self._dtype = getattr(self._torch, self._dtype_name)
        if where.kind == "cuda" and not self._torch.cuda.is_available():
            raise ValueError("this torch finds no GPU: use device cpu, or install a CUDA build")
        with full_precision(self.device):
            if isinstance(model, str | os.PathLike):
                place = "auto" if is_spread else self.device
                model = load_model(os.fspath(model), self._dtype, place, trust_remote_code)
            if device == "auto" and hasattr(model, "hf_device_map"):
                self.device = _input_device(model, self._dtype)
                self.module = model
            else:
                self.module = converted(model, self._dtype, self.device)
            self._frequencies = unrounded_frequencies(self.module)
        self._given_dtype = model.dtype
        self.lengths = lengths_of(model.config)
        self.has_encoder: bool = model.config.is_encoder_decoder
        self._own_settings = model.generation_config
        self.name: str = model.name_or_path
        self.kind = type(model).__name__
        self.vocab_size: int = model.get_input_embeddings().weight.shape[0]

    @property
    def provenance(self) -> dict[str, Any]:
        is_cast = self._given_dtype.itemsize < 4 and self._given_dtype != self._dtype
        return {
            "model": self.name,
            "dtype": self._dtype_name,
            **({"loaded_in": str(self._given_dtype).removeprefix("torch.")} if is_cast else {}),
            "torch": str(self._torch.__version__),
            "transformers": self._transformers.__version__,
        }

    @property
    def is_unrounded(self) -> bool:
        is_quantized = getattr(self.module, "is_quantized", False)
        return self._dtype_name in ("float32", "float64") and not is_quantized

    def special_ids(self, name: str) -> list[int]:
        """The ids that the model has for "eos", "pad" and so on."""
        sources = [self._own_settings]
        if name in ("eos", "decoder_start"):
            # A generation config may hold only sampling defaults, and engines then read the config.
            sources += [self.module.config, self.module.config.get_text_config(decoder=True)]
        stated = (getattr(source, f"{name}_token_id", None) for source in sources)
        found = next((ids for ids in stated if ids is not None), None)
        if isinstance(found, list | tuple):  # A tokenizer gives None for a token that it lacks.
            found = [each for each in found if each is not None]
        return [] if found is None else self._torch.as_tensor(found).ravel().tolist()

    def forced_tokens(self, prompt: list[int]) -> list[int]:
        """What the output must start with, such as a translation model's target language."""
        # transformers forces the decoder's second token, which most prompts already hold.
        return self.special_ids("forced_bos") if self.has_encoder or len(prompt) == 1 else []

    def fits(self, prompt: list[int], count: int) -> bool:
        """Whether the context has room for `count` new tokens."""
        return self._positions(prompt, count) <= self.lengths.context

    def require_fit(self, what: str, prompt: list[int], tokens: list[int], count: int) -> None:
        """Refuses what would index past an embedding, which on a GPU would end the process."""
        if not prompt:
            raise ValueError(f"{what} has an empty prompt: give it a start token")
        require_known(what, prompt + tokens, self.vocab_size)
        if not self.fits(prompt, count):
            raise ValueError(
                f"{what} needs {self._positions(prompt, count)} positions, and the model has "
                f"{self.lengths.context}: shorten the prompt or generate fewer tokens"
            )

    def logits(self, prompt: list[int], tokens: list[int]) -> tuple[Any, Any]:
        """The prompt's rows (None for an encoder's), and the rows that choose `tokens`."""
        if self.has_encoder:
            rows = self._forward(prompt, decoder_input=[self.start_id, *tokens[:-1]])
            return None, rows[: len(tokens)]
        sequence, switch = prompt + tokens[:-1], self.lengths.longrope_switch
        if len(tokens) > 1 and len(sequence) > self.lengths.dynamic_start:
            # Each key is cached with the frequencies of its own step, so no one pass gives these.
            return self.context_logits(prompt), self.decoded_logits(prompt, tokens)
        rows = self._forward(sequence)
        if len(prompt) <= switch < len(sequence):
            early = self._forward(sequence[: int(switch)])
            rows = self._torch.cat([early, rows[len(early) :]])
        return split_rows(rows, prompt, tokens)

    def decoded_logits(self, prompt: list[int], tokens: list[int]) -> Any:
        """The rows that choose `tokens`, one step at a time with a KV cache."""
        return self._decode(prompt, len(tokens), [], tokens)[1]

    def depends_on_length(self, length: int) -> bool:
        """Whether a sequence this long has other rotary frequencies than its own first tokens."""
        return length > min(self.lengths.longrope_switch, self.lengths.dynamic_start)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Within it, `module` computes as a reference must."""
        return self._running(self._own_settings)

    def whole_pass(self, inputs: dict[str, Any]) -> Any:
        """The logits of a batch, for use within `running`."""
        if self.has_encoder:  # FSMT has no causal mask while its cache is on.
            inputs = inputs | {"use_cache": False}
        elif getattr(self.module.config.get_text_config(), "num_kv_shared_layers", 0):
            # Such layers may share through the cache, which a fine-tuned config often turns off.
            inputs = inputs | {"use_cache": True}
        return self.module(**inputs, return_dict=True).logits

    def context_logits(self, prompt: list[int]) -> Any:
        return None if self.has_encoder else self._forward(prompt)

    def greedy(self, prompt: list[int], count: int, end_ids: list[int]) -> tuple[list[int], Any]:
        """The tokens and the very rows that chose them: another pass could flip a near tie."""
        early = self._steps_before_switch(prompt, count)
        tokens, rows = self._decode(prompt, early, end_ids)
        if early == count or tokens[-1] in end_ids:
            return tokens, rows
        later, later_rows = self._decode(prompt + tokens, count - early, end_ids)
        return tokens + later, self._torch.cat([rows, later_rows])

    def beam_search(
        self,
        prompt: list[int],
        count: int,
        end_ids: list[int],
        width: int,
        length_penalty: float,
        may_cache: bool,
    ) -> list[list[int]]:
        """Each beam's tokens, the best first."""
        return self._generate(
            prompt,
            count,
            end_ids,
            num_beams=width,
            num_return_sequences=width,
            length_penalty=length_penalty,
            use_cache=may_cache and self._steps_before_switch(prompt, count) == count,
        )[0]

    def row_of_beam(self, prompt: list[int], token: int, rival: int, lead: float) -> Any:
        """The log-probs after a beam of twice `token`, which the search puts first at step 1.

        At step 0, the beam of `rival` is `lead` ahead of it.
        """
        rows = []

        def steer(ids: Any, scores: Any) -> Any:
            rows.append(scores[:1].float().clone())
            scores = self._torch.full_like(scores, -math.inf)
            if len(rows) == 1:
                scores[:, token], scores[:, rival] = -2, lead - 2
            else:
                scores[:, token] = self._torch.where(ids[:, -1] == token, 0, -9)
            return scores

        self._generate(prompt, 3, [], steer=steer, num_beams=2, use_cache=True)
        return rows[-1]

    def _positions(self, prompt: list[int], count: int) -> int:
        return max(len(prompt), count) if self.has_encoder else len(prompt) + count - 1

    def _steps_before_switch(self, prompt: list[int], count: int) -> int:
        """How many of `count` steps one KV cache can serve, as LongRoPE's switch invalidates it.

        Some releases of transformers go on with the stale cache, and some lose the prompt.
        """
        room = self.lengths.longrope_switch - len(prompt) + 1
        return int(room) if 0 < room < count else count

    def _decode(
        self, prompt: list[int], count: int, end_ids: list[int], given: Sequence[int] = ()
    ) -> tuple[list[int], Any]:
        """Decodes with a KV cache, choosing greedily or taking the `given` tokens."""
        beams, rows = self._generate(prompt, count, end_ids, given, output_logits=True)
        return beams[0], self._torch.cat(rows)[: len(beams[0])].to(self._dtype)

    def _generate(
        self,
        prompt: list[int],
        count: int,
        end_ids: list[int],
        given: Sequence[int] = (),
        steer: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> tuple[list[list[int]], Any]:
        start = 1 if self.has_encoder else len(prompt)
        forced = given or self.forced_tokens(prompt)

        def force(ids: Any, scores: Any) -> Any:
            if (step := ids.shape[1] - start) < len(forced):
                scores = self._torch.full_like(scores, -math.inf)
                scores[:, forced[step]] = 0
            return scores

        settings = self._transformers.GenerationConfig(
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=end_ids or None,
            pad_token_id=end_ids[0] if end_ids else None,
            decoder_start_token_id=self.start_id if self.has_encoder else None,
            return_dict_in_generate=True,
            **options,
        )
        ids = self._batch(prompt)
        with self._running(settings):
            result = self.module.generate(
                input_ids=ids,
                attention_mask=self._torch.ones_like(ids),
                generation_config=settings,
                logits_processor=self._transformers.LogitsProcessorList([steer or force]),
            )
        beams = [_up_to_end(tokens, end_ids) for tokens in result.sequences[:, start:].tolist()]
        return beams, result.logits

    def _forward(self, tokens: list[int], decoder_input: list[int] | None = None) -> Any:
        ids = self._batch(tokens)
        inputs = {"input_ids": ids, "attention_mask": self._torch.ones_like(ids)}
        if decoder_input is not None:
            inputs["decoder_input_ids"] = self._batch(decoder_input)
        with self.running():
            rows = self.whole_pass(inputs)[0]
        # PEFT's prompt tuning puts rows for its virtual tokens first.
        return rows[-len(decoder_input or tokens) :]

    @property
    def start_id(self) -> int:
        if found := self.special_ids("decoder_start") or self.special_ids("bos"):
            return found[0]
        raise ValueError("the model's generation_config has no decoder_start_token_id")

    def _batch(self, tokens: list[int]) -> Any:
        return self._torch.tensor([tokens], device=self.device)

    @contextlib.contextmanager
    def _running(self, settings: Any) -> Iterator[None]:
        # The compiler would trace into the twins. Only torch 2.6 and later can set it aside.
        set_stance = getattr(self._torch.compiler, "set_stance", contextlib.nullcontext)
        with (
            set_stance("force_eager"),
            self._torch.no_grad(),
            full_precision(self.device),
            borrowed(self.module, self._frequencies, settings),
        ):
            if math.isfinite(self.lengths.dynamic_start):
                # Dynamic scaling keeps the longest sequence's frequencies until a short one comes.
                self.module(input_ids=self._batch([0]))
            yield


def _input_device(model: Any, dtype: Any) -> Any:
    """Of a model that transformers has spread over several devices, and that must stay there."""
    if model.dtype != dtype:
        raise ValueError(f"a model with a device_map cannot be converted: load it in {dtype}")
    places = (place for place in model.hf_device_map.values() if place not in ("cpu", "disk"))
    return import_torch().device(next(places, "cpu"))


def require_known(what: str, tokens: list[int], vocab_size: int) -> None:
    if outside := [token for token in tokens if not 0 <= token < vocab_size]:
        raise ValueError(
            f"{what} has the token {outside[0]}, and the model knows 0 to {vocab_size - 1}"
        )


def _up_to_end(tokens: list[int], end_ids: list[int]) -> list[int]:
    ends = (step + 1 for step, token in enumerate(tokens) if token in end_ids)
    return tokens[: next(ends, len(tokens))]
