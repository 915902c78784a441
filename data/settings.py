"""Which problems to load, and how to put them to the model."""

from pydantic import PositiveInt

from grpo.settings import Settings


class DataSettings(Settings):
    source: str = "gsm8k"
    """A known name, a hub id, or a JSON, JSON Lines, CSV, TSV or Parquet file."""
    split: str | None = None
    """The split to read. By default train, or the test split of a source that has no train."""
    subset: str | None = None
    """The configuration of a hub data set that has several."""
    question_column: str | None = None
    """The column with the question or the chat messages, if its name is not a usual one."""
    answer_column: str | None = None
    """The column with the gold answer, dotted if nested: `reward_model.ground_truth`."""
    id_column: str | None = None
    """The column that names each problem. By default a usual one, or else the row number."""
    limit: PositiveInt | None = None
    """Keep only this many usable problems, from the top."""
    instruction: str = "Reason step by step, and put your final answer in \\boxed{}."
    """Text that follows each question in the prompt."""
    system_prompt: str | None = None
    """A system message to open each prompt with."""
    shuffle: bool = True
    """Visit the problems in a new seeded order each epoch."""
