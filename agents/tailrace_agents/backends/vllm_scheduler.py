"""A scheduler for vLLM's engine core, which makes a moved request go on as a preempted one does.

The agent sends a choice's earlier tokens at the end of the prompt, and their number in `extra_args`. vLLM has
no public way to say that they are output, so every use of its private scheduling interfaces is here, and
`test_vllm_scheduler.py` fails when they change. This file imports nothing of Tailrace's, so that it can be
copied to a `vllm serve` that lacks the package.
"""

from collections.abc import Callable
from typing import Any

# The value for vLLM's --scheduler-cls.
SCHEDULER = f"{__name__}.create"
# The key of `extra_args` that says how many tokens at the end of the prompt are earlier output.
GENERATED_KEY = "tailrace_generated_tokens"


def create(vllm_config: Any, structured_output_manager: Any, **options: Any) -> Any:
    """Return the scheduler that vLLM would have chosen, with our additions. vLLM calls this like a class."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    # Model Runner V1 would never read a new request's output, so there the tokens must stay in the prompt.
    takes_output = vllm_config.use_v2_model_runner

    class ResumingScheduler(base):  # type: ignore[misc]
        def add_request(self, request: Any) -> None:
            if takes_output and (count := _generated_count(request)):
                _move_to_output(request, count)
            super().add_request(request)

    manager = structured_output_manager
    manager._create_grammar = _catching_up(manager._create_grammar)
    return ResumingScheduler(vllm_config=vllm_config, structured_output_manager=manager, **options)


def _generated_count(request: Any) -> int:
    """Ignore a bad value, which another client of a `vllm serve` can send: an error would end the core."""
    count = (getattr(request.sampling_params, "extra_args", None) or {}).get(GENERATED_KEY)
    return count if isinstance(count, int) and 0 < count < request.num_tokens else 0


def _move_to_output(request: Any, count: int) -> None:
    """Make the end of the prompt output, which penalties and bad words count. The limits then include it."""
    request._output_token_ids.extend(request.all_token_ids[-count:])
    request.num_prompt_tokens -= count
    if request.prompt_token_ids:
        request.prompt_token_ids = request.prompt_token_ids[:-count]
    sampling = request.sampling_params
    request.max_tokens = sampling.max_tokens = sampling.max_tokens + count
    if sampling.min_tokens:
        sampling.min_tokens += count
    # These statistics assert that no more tokens come from the cache than the prompt has.
    request.prefill_stats = None


def _catching_up(create_grammar: Callable[..., Any]) -> Callable[..., Any]:
    """Feed each new grammar the earlier output. vLLM runs this in a thread, so it holds up no step."""

    def create_and_catch_up(request: Any, *rest: Any) -> Any:
        grammar = create_grammar(request, *rest)
        # `all_token_ids` is the same before and after `_move_to_output`, which runs in another thread.
        count = _generated_count(request)
        if count and not grammar.accept_tokens(request.request_id, request.all_token_ids[-count:]):
            # vLLM fails this request alone, as it does for a grammar that it cannot compile.
            raise ValueError("The tokens so far do not fit the grammar.")
        return grammar

    return create_and_catch_up
