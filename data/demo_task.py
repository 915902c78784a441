"""The demo's generated word problems, and solutions to them with overthinking planted in.

A problem of level n takes n sums or differences. Every solution is right from its first result
on, so all that follows can be cut at no cost.
"""

import random
import zlib
from dataclasses import dataclass
from typing import Any

from grpo.core import THINK_CLOSE, THINK_OPEN
from grpo.errors import UserError

LEVELS = (1, 2, 3)
SIZES = {"train": 4096, "test": 256}

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kai", "Lena")
_THINGS = ("apples", "books", "coins", "cards", "shells", "stamps", "pens", "marbles", "stickers")
_GAINS = ("buys {} more", "finds {} more", "is given {} more", "wins {} more")
_LOSSES = ("sells {}", "loses {}", "gives away {}", "donates {}")

_DOUBTS = (
    "Wait, I may have slipped somewhere.",
    "Wait, is that really right?",
    "Hmm, wait, that felt too quick.",
    "But I could have misread the question.",
    "But maybe I mixed up the numbers.",
    "Alternatively, I might have missed a step.",
    "Hold on, I am not sure yet.",
    "Actually, wait, a mistake is easy here.",
)
_RESOLVES = (
    "Let me check.",
    "Let me check it again.",
    "I should check each step.",
    "I will go over it once more.",
    "One more check cannot hurt.",
    "Better to check the sums.",
)
_CONFIRMATIONS = (
    "Yes, it is still {}.",
    "That gives {} again.",
    "So {} holds up.",
    "Same result, {}.",
    "Good, I get {} as before.",
    "It comes to {} once more.",
)
# How many times a solution doubts its result, and how often. The few brief ones give training
# something to prefer.
_DOUBT_WEIGHTS = {0: 2, 1: 2, 2: 2, 3: 3, 4: 5, 5: 4, 6: 2}


@dataclass(frozen=True)
class Story:
    name: str
    things: str
    start: int
    changes: tuple[int, ...]
    question: str

    @property
    def answer(self) -> int:
        return self.start + sum(self.changes)

    @property
    def split(self) -> str:
        """Decided by the numbers alone, so that no test problem is a training one reworded."""
        return "test" if zlib.crc32(repr((self.start, self.changes)).encode()) % 5 == 0 else "train"


def demo_stories(split: str) -> list[Story]:
    """The same distinct stories on every call, with the levels in turn."""
    if split not in SIZES:
        raise UserError(f"the demo has no split {split!r}. Choose from: {', '.join(SIZES)}.")
    rng = random.Random(split)
    stories: dict[str, Story] = {}
    while len(stories) < SIZES[split]:
        story = _story(rng, LEVELS[len(stories) % len(LEVELS)])
        if story.split == split:
            stories[story.question] = story
    return list(stories.values())


def demo_rows(split: str) -> list[dict[str, Any]]:
    return [
        {
            "id": f"{split}-{number}",
            "question": story.question,
            "answer": str(story.answer),
            "level": len(story.changes),
        }
        for number, story in enumerate(demo_stories(split))
    ]


def overthinking_solution(story: Story, rng: random.Random) -> str:
    sums, total = [], story.start
    for change in story.changes:
        sums.append(f"{total} {'+' if change > 0 else '-'} {abs(change)} = {total + change}")
        total += change
    working = ", then ".join(sums)
    paragraphs = [
        f"{story.name} starts with {story.start} {story.things}.",
        f"I work out {working}. So {story.name} has {total} {story.things}.",
    ]
    (doubts,) = rng.choices(list(_DOUBT_WEIGHTS), list(_DOUBT_WEIGHTS.values()))
    for _ in range(doubts):
        doubt, resolve, confirmation = map(rng.choice, (_DOUBTS, _RESOLVES, _CONFIRMATIONS))
        paragraphs.append(f"{doubt} {resolve} {working}. {confirmation.format(total)}")
    thinking = "\n\n".join(paragraphs)
    return f"{THINK_OPEN}\n{thinking}\n{THINK_CLOSE}\n\n**Final Answer:**\n\n\\boxed{{{total}}}"


def _story(rng: random.Random, level: int) -> Story:
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    start = total = rng.randint(2, 12)
    changes, sentences = [], [f"{name} has {start} {things}."]
    for _ in range(level):
        amount = rng.randint(1, 6)
        loses = amount < total and rng.random() < 0.5
        changes.append(-amount if loses else amount)
        total += changes[-1]
        event = rng.choice(_LOSSES if loses else _GAINS).format(amount)
        sentences.append(f"{'Then ' if len(changes) > 1 else ''}{name} {event}.")
    sentences.append(f"How many {things} does {name} have now?")
    return Story(name, things, start, tuple(changes), " ".join(sentences))
