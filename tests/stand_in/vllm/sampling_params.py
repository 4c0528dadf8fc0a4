from dataclasses import dataclass
from enum import Enum


class RequestOutputKind(Enum):
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    temperature: float
    top_k: int
    top_p: float
    seed: int
    max_tokens: int
    stop_token_ids: list[int]
    ignore_eos: bool
    logprobs: int
    flat_logprobs: bool
    detokenize: bool
    output_kind: RequestOutputKind
