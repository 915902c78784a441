"""The public data sets that have a short name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KnownSet:
    hub_id: str
    subset: str | None = None
    benchmark: bool = True
    """It is meant for evaluation, so a lone split is `test` even if the hub calls it `train`."""


KNOWN_SETS = {
    "gsm8k": KnownSet("openai/gsm8k", "main", benchmark=False),
    "deepscaler": KnownSet("agentica-org/DeepScaleR-Preview-Dataset", benchmark=False),
    "math500": KnownSet("HuggingFaceH4/MATH-500"),
    "aime24": KnownSet("HuggingFaceH4/aime_2024"),
    "amc23": KnownSet("zwhe99/amc23"),
    "gaokao23": KnownSet("MARIO-Math-Reasoning/Gaokao2023-Math-En"),
    "mmlu": KnownSet("cais/mmlu", "all"),
    "gpqa": KnownSet("Idavidrein/gpqa", "gpqa_diamond"),
}
