"""What classifiers got wrong."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dg_keras.data.dataset import Example
from dg_keras.pages.attempts import Attempt, Mistake

NOTE = (
    "The test images that most methods get wrong, most confidently, as true class → usual answer, "
    "with that answer's highest score."
)
PICTURES, PICTURE_SIDE, HAS_CONFUSIONS = 8, 160, True


def confusions(examples: Sequence[Example], attempt: Attempt) -> Counter[tuple[str, str]]:
    return Counter((str(e.label), attempt.said[e.name].labels[0]) for e in examples)


def galleries(
    heading: str, examples: Sequence[Example], attempts: Mapping[str, Attempt]
) -> dict[str, list[Mistake]]:
    missed = []
    for example in examples:
        said = (attempt.said[example.name] for attempt in attempts.values())
        if wrong := [answer for answer in said if answer.labels[0] != example.label]:
            missed.append((example, wrong, sum(float(answer.scores[0]) for answer in wrong)))
    missed.sort(key=lambda entry: (-len(entry[1]), -entry[2]))
    shown = []
    for example, wrong, _ in missed[:PICTURES]:
        usual = Counter(answer.labels[0] for answer in wrong).most_common(1)[0][0]
        surest = max(answer.scores[0] for answer in wrong if answer.labels[0] == usual)
        detail = f"{len(wrong)} of {len(attempts)} wrong; {surest:.2f}"
        shown.append(Mistake(example, f"{example.label} → {usual}", detail))
    return {heading: shown}
