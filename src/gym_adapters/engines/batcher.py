"""Continuous batching for a transformers model, on a thread of its own.

Calls that arrive together are prefilled as a cohort, padded on the left. Cohorts merge as soon as their
caches allow it, and a finished row leaves at once, so a short call never waits for a long one.
"""

import inspect
import math
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from anyio import from_thread, lowlevel
from attrs import define, field
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.tokens import Sampling
from gym_adapters.tasks import Signal
from gym_core import EngineError, chat
from gym_core.capture.call import Version
from gym_core.identity import derive_seed

_GATHER_SECONDS = 0.02
_PREFILL_TOKENS = 2048  # Per forward pass, padding included. It bounds memory, and the stall of running rows.


@define(eq=False)
class _DecodeJob:
    sampling: Sampling
    sampled: list[int] = field(factory=list)
    abandoned: bool = False
    inbox: deque[Chunk | Exception] = field(factory=deque)
    arrived: Signal = field(factory=Signal)

    @property
    def prompt(self) -> list[int]:
        return self.sampling.prompt_ids


@define
class _Cohort:
    jobs: list[_DecodeJob]
    mask: Any
    cache: Any = None

    @property
    def can_merge(self) -> bool:
        return type(self.cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in self.cache.layers)

    def keep(self, rows: list[int]) -> None:
        self.jobs = [self.jobs[row] for row in rows]
        self.mask = self.mask[rows]
        if rows:
            self.cache.reorder_cache(torch.tensor(rows, device=self.mask.device))

    def absorb(self, other: "_Cohort") -> None:
        width = int(max(self.mask.sum(1).max(), other.mask.sum(1).max()))
        self.jobs += other.jobs
        self.mask = _stacked(self.mask, other.mask, width, trailing=0)
        for ours, theirs in zip(self.cache.layers, other.cache.layers, strict=True):
            ours.keys = _stacked(ours.keys, theirs.keys, width, trailing=1)
            ours.values = _stacked(ours.values, theirs.values, width, trailing=1)


class Batcher:
    def __init__(self, model: Any, stop_ids: frozenset[int], max_batch: int, version: Callable[[], Version]) -> None:
        self._version = version
        self._model = model
        self._stop_ids = stop_ids
        self._max_batch = max_batch
        self._accepts = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepts else "past_key_values"
        self._arrivals: queue.SimpleQueue[_DecodeJob | None] = queue.SimpleQueue()
        self._cohorts: list[_Cohort] = []
        self._closed = False
        self._forward_lock = threading.Lock()
        self._loop = lowlevel.current_token()
        self._thread = threading.Thread(target=self._serve, name="gym-core batcher", daemon=True)
        self._thread.start()

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        job = _DecodeJob(sampling)
        self._arrivals.put(job)
        try:
            while True:
                await job.arrived.until(lambda: job.inbox)
                if isinstance(chunk := job.inbox.popleft(), Exception):
                    raise EngineError(f"Generation failed: {type(chunk).__name__}: {chunk}")
                yield chunk
                if chunk.finish:
                    return
        finally:
            job.abandoned = True

    def wait_for_pass(self) -> None:
        with self._forward_lock:
            return

    def close(self) -> None:
        """Returns once the forward pass under way has ended: torch aborts if the interpreter exits during one."""
        self._closed = True
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self) -> None:
        with torch.inference_mode():
            while not self._closed:
                for jobs in _prefill_groups(self._admit()):
                    self._prefill(jobs)
                self._cohorts = [cohort for cohort in self._cohorts if cohort.jobs]
                if self._cohorts and not self._closed:
                    self._advance(self._cohorts[0], self._next_inputs)
                    self._cohorts = [cohort for cohort in self._cohorts[1:] + self._cohorts[:1] if cohort.jobs]

    def _admit(self) -> list[_DecodeJob]:
        running = sum(len(cohort.jobs) for cohort in self._cohorts)
        admitted: list[_DecodeJob] = []
        with suppress(queue.Empty):
            while running + len(admitted) < self._max_batch:
                # When idle, wait for a first call and then a moment for those that come with it.
                job = self._arrivals.get(block=not running, timeout=_GATHER_SECONDS if admitted else None)
                if job is None:
                    return []
                if not job.abandoned:
                    admitted.append(job)
        return admitted

    def _prefill(self, jobs: list[_DecodeJob]) -> None:
        width = max(len(job.prompt) for job in jobs)
        ids = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in jobs], device=self._model.device)
        self._cohorts.append(_Cohort(jobs, (ids >= 0).long()))
        self._advance(self._cohorts[-1], lambda _: ids.clamp(min=0))

    def _next_inputs(self, cohort: _Cohort) -> Any:
        for other in self._cohorts[1:] if cohort.can_merge else ():
            cohort.absorb(other)
            other.jobs = []
        cohort.mask = torch.nn.functional.pad(cohort.mask, (0, 1), value=1)
        return torch.tensor([[job.sampled[-1]] for job in cohort.jobs], device=self._model.device)

    def _advance(self, cohort: _Cohort, inputs: Callable[[_Cohort], Any]) -> None:
        """One forward pass: a token for each row."""
        results: Sequence[Chunk | Exception]
        try:
            with self._forward_lock:
                if all(job.abandoned for job in cohort.jobs):  # After a pause, the weights may be changing.
                    cohort.jobs = []
                    return
                ids = inputs(cohort)  # It may merge other cohorts into this one.
                jobs = cohort.jobs
                version = self._version()
                logits = self._forward(cohort, ids)
            results = chunks = [self._next_chunk(job, row, version) for job, row in zip(jobs, logits, strict=True)]
            unfinished = [row for row, job in enumerate(jobs) if not (chunks[row].finish or job.abandoned)]
            if len(unfinished) < len(jobs):
                cohort.keep(unfinished)
        except Exception as error:  # Out of memory, most likely. The rollouts try again.
            jobs, cohort.jobs = cohort.jobs, []
            results = [error] * len(jobs)
        with suppress(RuntimeError):  # The event loop may be gone.
            from_thread.run_sync(_deliver, jobs, results, token=self._loop)

    def _forward(self, cohort: _Cohort, ids: Any) -> Any:
        positions = (cohort.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        output = self._model(
            input_ids=ids,
            attention_mask=cohort.mask,
            use_cache=True,
            **{self._cache_name: cohort.cache},
            **{name: value for name, value in optional.items() if name in self._accepts},
        )
        cohort.cache = getattr(output, self._cache_name)
        return output.logits[:, -1].float()

    def _next_chunk(self, job: _DecodeJob, logits: Any, version: Version) -> Chunk:
        token = _draw(_penalised(logits, job), job.sampling, job.sampling.position + len(job.sampled))
        job.sampled.append(token)
        logprob = float(logits[token] - logits.logsumexp(0))
        if token in self._stop_ids:
            return Chunk([token], [logprob], version, "stop")
        return Chunk([token], [logprob], version, "length" if len(job.sampled) >= job.sampling.max_tokens else None)


def _deliver(jobs: list[_DecodeJob], results: Sequence[Chunk | Exception]) -> None:
    for job, result in zip(jobs, results, strict=True):
        job.inbox.append(result)
        job.arrived.notify()


def _penalised(logits: Any, job: _DecodeJob) -> Any:
    """A repetition penalty makes less likely each token that is in the prompt or in the reply so far."""
    penalty = job.sampling.request.params.get(chat.EXTRA, {}).get("repetition_penalty", 1)
    if penalty == 1:
        return logits
    is_seen = torch.zeros_like(logits, dtype=torch.bool)
    is_seen[job.prompt + job.sampled] = True
    lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(is_seen, lowered, logits)


def _draw(logits: Any, sampling: Sampling, position: int) -> int:
    """Gumbel sampling, seeded by the call and the token's position, so that neither a batch nor a cut changes it."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    scores = logits / sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores[scores < scores.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        ranked, order = scores.softmax(0).sort(descending=True)
        scores[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = -torch.inf
    if sampling.min_p:  # A share of the likeliest token's probability.
        scores[scores < scores.max() + math.log(sampling.min_p)] = -torch.inf
    generator = torch.Generator(logits.device).manual_seed(derive_seed(sampling.seed, position))
    noise = torch.empty_like(scores).exponential_(generator=generator)
    return int((scores - noise.clamp(min=1e-30).log()).argmax())


def _prefill_groups(jobs: list[_DecodeJob]) -> list[list[_DecodeJob]]:
    groups: list[list[_DecodeJob]] = []
    for job in sorted(jobs, key=lambda job: len(job.prompt)):
        if not groups or (len(groups[-1]) + 1) * len(job.prompt) > _PREFILL_TOKENS:
            groups.append([])
        groups[-1].append(job)
    return groups


def _stacked(first: Any, second: Any, width: int, *, trailing: int) -> Any:
    """Join two batches, padding or cropping each on the left of the axis that has `trailing` axes after it."""
    pad = torch.nn.functional.pad
    return torch.cat(
        [pad(each, (0, 0) * trailing + (width - each.shape[-1 - trailing], 0)) for each in (first, second)]
    )
