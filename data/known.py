"""The public data sets that have a short name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KnownSet:
    title: str
    hub_id: str
    subset: str | None = None
    splits: tuple[str, ...] = ("test",)
    """By their purpose: a benchmark's lone split is `test` even if the hub calls it `train`."""
    samples: int = 1
    """Of each problem, in the papers' evaluations."""


KNOWN_SETS = {
    "gsm8k": KnownSet("GSM8K", "openai/gsm8k", "main", ("train", "test")),
    "deepscaler": KnownSet(
        "DeepScaleR", "agentica-org/DeepScaleR-Preview-Dataset", splits=("train",)
    ),
    "math500": KnownSet("MATH500", "HuggingFaceH4/MATH-500"),
    "aime24": KnownSet("AIME24", "HuggingFaceH4/aime_2024", samples=8),
    "amc23": KnownSet("AMC23", "zwhe99/amc23", samples=8),
    "gaokao23": KnownSet("Gaokao23", "MARIO-Math-Reasoning/Gaokao2023-Math-En"),
    "mmlu": KnownSet("MMLU", "cais/mmlu", "all"),
    "gpqa": KnownSet("GPQA Diamond", "Idavidrein/gpqa", "gpqa_diamond"),
}
