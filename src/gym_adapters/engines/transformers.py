"""A Hugging Face model in this process."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gym_adapters.engines.base import Engine
from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.threads import in_thread
from gym_core import EngineError, ModelReply, ModelRequest, SetupError

if TYPE_CHECKING:
    from gym_adapters.engines.batcher import Batcher

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULT_MAX_OUTPUT_TOKENS = 1024


class TransformersEngine(Engine):
    """`model` is a name on the Hugging Face Hub or a folder. It runs on a GPU if there is one."""

    def __init__(self, model: str = DEFAULT_MODEL, *, device: str | None = None, max_batch: int = 32) -> None:
        self._name = str(model)
        self._device = device
        self._max_batch = max_batch
        self._batcher: Batcher | None = None

    async def open(self) -> Mapping[str, Any]:
        model, tokenizer = await in_thread(self._load)
        from gym_adapters.engines.batcher import Batcher

        self._format = await in_thread(ChatFormat, tokenizer, model.config)
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        stops = model.generation_config.eos_token_id
        self._stop_ids = frozenset([*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id]) - {None}
        self._batcher = Batcher(model, self._stop_ids, self._max_batch)
        self._batcher.start()
        return {"model": self._name, "chat template": self._format.template_digest}

    async def aclose(self) -> None:
        batcher, self._batcher = self._batcher, None
        if batcher:
            await in_thread(batcher.close)

    async def generate(self, request: ModelRequest) -> ModelReply:
        from gym_adapters.engines.batcher import Job

        assert self._batcher, "open the engine first"
        params, tools = request.params, request.params.get("tools", [])
        try:
            prompt = await in_thread(self._format.prompt_ids, request.messages, tools)
        except ValueError as error:
            raise EngineError(f"The conversation cannot be sent: {error}.", retryable=False) from None
        room = self._context - len(prompt)
        if room <= 0:
            return ModelReply(model=self._name, incomplete="context_length")
        budget = params.get("max_output_tokens", _DEFAULT_MAX_OUTPUT_TOKENS)
        job = Job(prompt, min(budget, room), params.get("temperature", 1.0), params.get("top_p", 1.0), request.seed)
        await self._batcher.generate(job)
        stopped = job.generated[-1] in self._stop_ids
        return ModelReply(
            output=await in_thread(self._format.parse, prompt, job.generated, tools),
            model=self._name,
            input_tokens=len(prompt),
            output_tokens=len(job.generated),
            incomplete=None if stopped else "max_output_tokens" if budget <= room else "context_length",
        )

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
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._name)
            # On a CPU, half precision is slower, and makes a reply depend on what it was batched with.
            dtype = torch.float32 if device.type == "cpu" else "auto"
            model = transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype=dtype)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise SetupError(f"Cannot load the model {self._name!r}; check its name. {cause}") from None
        return model.to(device).eval(), tokenizer
