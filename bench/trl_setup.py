"""How `trl_peer.py` sets up TRL and its colocated vLLM, and what it watches them with."""

import argparse
import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import trl.generation.vllm_generation as trl_vllm
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from vllm import LLM, SamplingParams

Record = dict[str, Any]
ANSWERS_A_STEP = 256


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.mark()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.mark()
        print(f"step {len(self.steps())}: {self.steps()[-1]:.2f} s", flush=True)

    def mark(self) -> None:
        torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def steps(self) -> list[float]:
        return [b - a for a, b in pairwise(self.marks)]


def add_settings(parser: argparse.ArgumentParser, *, steps: int, master: str, micro_batch: int) -> None:
    """The flags that `trainer` reads."""
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--master", default=master, help="the type of the trained weights")
    parser.add_argument("--micro-batch", type=int, default=micro_batch)
    parser.add_argument("--vllm-share", type=float, default=0.35, help="of the GPU's memory")
    parser.add_argument("--kv-gib", type=int, metavar="N", help="vLLM's KV cache, in place of what its share leaves")
    parser.add_argument("--sleep", action="store_true", help="vLLM gives its memory back for the update")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing")
    parser.add_argument("--ngram", type=int, metavar="N", help="vLLM drafts N tokens from an answer's own text")
    parser.add_argument("--ngram-method", choices=["ngram", "ngram_gpu"], default="ngram")


def trainer(
    model: str,
    rows: list[Record],
    reward: Callable[..., list[float]],
    clock: Clock,
    args: argparse.Namespace,
    *,
    engine: Callable[..., LLM] = LLM,
    processing_class: Any = None,
    tools: list[Callable[..., Any]] | None = None,
    **settings: Any,
) -> GRPOTrainer:
    # TRL has no settings for these, so it is handed a constructor that has them.
    lookup = {"method": args.ngram_method, "prompt_lookup_min": 2, "prompt_lookup_max": 6}
    trl_vllm.LLM = functools.partial(
        engine,
        speculative_config=lookup | {"num_speculative_tokens": args.ngram} if args.ngram else None,
        kv_cache_memory_bytes=args.kv_gib and args.kv_gib << 30,
    )
    config = GRPOConfig(
        tempfile.mkdtemp(),
        max_steps=args.steps,
        use_vllm=True,
        vllm_gpu_memory_utilization=args.vllm_share,
        vllm_enable_sleep_mode=args.sleep,
        num_generations=8,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=ANSWERS_A_STEP // args.micro_batch,
        gradient_checkpointing=args.recompute,
        bf16=True,
        use_liger_kernel=True,
        model_init_kwargs={"dtype": args.master},
        lr_scheduler_type="constant",
        adam_beta2=0.98,
        weight_decay=0.1,
        epsilon_high=0.28,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    run = GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=processing_class,
        tools=tools,
        callbacks=[clock],
    )
    run.remove_callback(PrinterCallback)
    return run


@contextlib.contextmanager
def awake_vllm(run: GRPOTrainer) -> Iterator[LLM]:
    """The trainer's vLLM with the latest weights, for use outside a step."""
    generation = run.vllm_generation
    generation.sync_weights()
    if generation.enable_sleep_mode:
        generation.llm.wake_up(tags=["kv_cache"])
    yield generation.llm
    if generation.enable_sleep_mode:
        # TRL wakes it again, since a step begins by sending the weights.
        generation.llm.sleep(level=2)


def print_kernels(run: GRPOTrainer) -> None:
    """Profiles a micro-batch and a short rollout, since a missing fast kernel is replaced without an error."""
    ids = torch.randint(1000, (run.args.per_device_train_batch_size, 1024), device="cuda")
    with profiled("learner"), torch.autocast("cuda", torch.bfloat16):
        run.model.base_model(input_ids=ids, use_cache=False).last_hidden_state.sum().backward()
    prompts = [{"prompt_token_ids": row[:100]} for row in ids.tolist()]
    with awake_vllm(run) as llm, profiled("vLLM"):
        LLM.generate(llm, prompts, SamplingParams(max_tokens=8, ignore_eos=True), use_tqdm=False)


@contextlib.contextmanager
def profiled(title: str) -> Iterator[None]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)[:30]:
        print(f"{title}: {kernel.self_device_time_total / 1000:7.2f} ms {kernel.key[:80]}", flush=True)
