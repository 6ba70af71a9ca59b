"""Replays a run with an agent of `parity_agent.py`, and makes sure that its episodes check what they are meant to."""

import itertools
import pathlib

from parity_cases import STEPS, Case
from parity_replay import Replay, Sample

PAGE_TOKENS = 16


def spans(sequence: Sample) -> list[int]:
    """The lengths of the prompt, and then of each reply and of what was appended to it."""
    return [len(list(span)) for _, span in itertools.groupby(sequence["sampled"])]


class EpisodeReplay(Replay):
    def __init__(self, folder: pathlib.Path, case: Case) -> None:
        super().__init__(folder, case)
        self.remainders: set[int] = set()

    def step(self, step: int, batch: list[Sample], metrics: dict[str, float]) -> None:
        for sample in batch:
            all_spans = [spans(sequence) for sequence in sample["sequences"]]
            replies = [len(lengths) // 2 for lengths in all_spans]
            assert replies == ([1, 2] if self.case.agent == "rewrite" else [3]), replies
            self.remainders |= {length % PAGE_TOKENS for lengths in all_spans for length in lengths[2::2]}
        # A rewritten history has half as many appended spans, and is there for its second sequence.
        if step == STEPS and self.case.agent == "play":
            assert len(self.remainders) == PAGE_TOKENS, f"appended only {self.remainders} modulo a page"
        assert metrics["queued"] or "kv_tokens" not in self.case.memory, "no episode was pre-empted"
        super().step(step, batch, metrics)
