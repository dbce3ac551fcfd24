"""A Hugging Face model in this process."""

from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.tokenizer_format import TokenizerFormat, first_line
from gym_adapters.engines.tokens import CLIENT_SETTINGS, Sampling, TokenEngine
from gym_adapters.threads import in_thread
from gym_core import InputError, SetupError
from gym_core.capture.call import Version

if TYPE_CHECKING:
    from gym_adapters.engines.batcher import Batcher

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TransformersEngine(TokenEngine):
    """`model` is a name on the Hugging Face Hub or a folder, which runs on a GPU if there is one.

    Or it is a trainer's live model, with its `tokenizer`. That is used as it is: put it in eval mode.
    """

    holds_its_model = True
    _default_max_tokens = 1024
    _extras = (*CLIENT_SETTINGS, "top_k", "min_p", "repetition_penalty")

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        max_batch: int = 32,
        chat_template: str | None = None,
    ) -> None:
        is_live = hasattr(model, "forward")
        if is_live != (tokenizer is not None) or (is_live and (device or chat_template)):
            raise InputError(
                "Give a model's name, with any device or chat template, or a loaded model and its tokenizer."
            )
        super().__init__(model=type(model).__name__ if is_live else str(model))
        self._live = (model, tokenizer) if is_live else None
        self.weight_version: Version = None
        """Read before each forward pass, and recorded with the tokens that it samples."""
        self._device, self._chat_template = device, chat_template
        self._max_batch = max_batch
        self._batcher: Batcher | None = None

    async def open(self) -> Mapping[str, Any]:
        model, tokenizer = self._live or await in_thread(self._load)
        from gym_adapters.engines.batcher import Batcher

        self._format = await in_thread(TokenizerFormat, tokenizer)
        self._context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        stops = model.generation_config.eos_token_id
        model_stops = stops if isinstance(stops, list) else [stops]
        stop_ids = frozenset([*model_stops, tokenizer.eos_token_id, *self._format.stop_ids]) - {None}
        self._batcher = Batcher(model, stop_ids, self._max_batch, lambda: self.weight_version)
        return await super().open()

    async def aclose(self) -> None:
        batcher, self._batcher = self._batcher, None
        if batcher:
            await in_thread(batcher.close)

    async def wait_until_quiet(self) -> None:
        """After its calls were cut: return once no forward pass reads the weights."""
        if self._batcher:
            await in_thread(self._batcher.wait_for_pass)

    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        assert self._batcher, "open the engine first"
        return self._batcher.sample(sampling)

    def _load(self) -> tuple[Any, Any]:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise SetupError(
                f"Running a model in this process needs {error.name}. Install gym-core with its `local` extra "
                '(in a clone: pip install ".[local]"), or name a server with --model-url.'
            ) from None
        transformers.utils.logging.disable_progress_bar()
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = torch.device(self._device or accelerator or "cpu")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._model, trust_remote_code=False)
            # On a CPU, half precision is slower, and makes a reply depend on what it was batched with.
            dtype = torch.float32 if device.type == "cpu" else "auto"
            model = transformers.AutoModelForCausalLM.from_pretrained(self._model, dtype=dtype, trust_remote_code=False)
        except Exception as error:
            raise SetupError(f"Cannot load the model {self._model!r}; check its name. {first_line(error)}") from None
        tokenizer.chat_template = self._chat_template or tokenizer.chat_template
        return model.to(device).eval(), tokenizer
