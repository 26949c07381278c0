"""The synthetic text that the small model is trained and evaluated on.

Stories come from a stochastic grammar with number agreement, verbs that select their objects, and characters who
keep their attributes throughout a story. Chats are solved questions of the kind that `optimize` asks.
"""

import random

from relufy.data.questions import CALIBRATION, KINDS, TEST, make_questions

NAMES = ["Ana", "Ben", "David", "Elena", "Grace", "Hiro", "Julia", "Kofi", "Nina", "Omar"]
ANIMALS = ["cat", "dog", "horse", "rabbit", "goat", "otter", "raven", "tiger"]
QUALITIES = ["little", "old", "quiet", "strange", "heavy", "yellow", "blue", "shiny"]
PLACES = ["forest", "garden", "island", "bridge", "valley", "market"]
OBJECTS = {
    "eat": ["apple", "carrot", "melon", "walnut"],
    "climb": ["ladder", "tower", "hill"],
    "break": ["mirror", "kettle", "hammer", "needle"],
    "hear": ["drum", "engine", "bell"],
    "want": ["jacket", "candle", "apple", "mirror", "drum"],
}


def zipf_choice(rng, options):
    return rng.choices(options, [1 / rank for rank in range(1, len(options) + 1)])[0]


def sentence(rng, characters):
    owner, quality, animal, plural, place = zipf_choice(rng, characters)
    noun = animal + "s" * plural
    subject = zipf_choice(rng, [f"The {quality} {noun}", f"The {noun} of {owner}", f"The {noun}"])
    if rng.random() < 0.3:  # A distractor, with which the verb must not agree.
        subject += f" near the {rng.choice(ANIMALS)}{rng.choice(['', 's'])}"
    if rng.random() < 0.3:
        return f"{subject} {'sleep' if plural else 'sleeps'} in the {place}."
    verb = zipf_choice(rng, list(OBJECTS))
    ending = rng.choice(["", f" with {owner}", f" because {'they are' if plural else 'it is'} {quality}"])
    return f"{subject} {verb}{'' if plural else 's'} the {zipf_choice(rng, OBJECTS[verb])}{ending}."


def story(rng):
    count = rng.randint(2, 3)
    owners, qualities, animals, places = (rng.sample(words, count) for words in (NAMES, QUALITIES, ANIMALS, PLACES))
    characters = list(zip(owners, qualities, animals, rng.choices([False, True], k=count), places, strict=True))
    opening = [
        f"{owner} keeps {'two' if plural else 'one'} {quality} {animal}{'s' * plural} in the {place}."
        for owner, quality, animal, plural, place in characters
    ]
    return " ".join(opening + [sentence(rng, characters) for _ in range(rng.randint(3, 8))])


def chat(rng):
    """Two solved questions of one kind. Seed 0 is excluded, because the commands ask its questions."""
    kind, wording = rng.choice(list(KINDS)), rng.choice([CALIBRATION, CALIBRATION, TEST])
    example, (question,) = make_questions(kind, 1, wording, rng.randrange(1, 2**32))
    turns = [turn for each in (example, question) for turn in (("user", each.text), ("assistant", each.answer))]
    return [{"role": role, "content": text} for role, text in turns]


def documents(count, split):
    """Return stories and chats as the rows of a JSONL file. Each `split` has its own seed."""
    rng = random.Random(split)
    return [{"text": story(rng)} if rng.random() < 0.25 else {"messages": chat(rng)} for _ in range(count)]


def render(row):
    """Return the text of a document. A chat is formatted as the model's chat template formats it."""
    return row.get("text") or "".join(f"<s>{turn['role']}: {turn['content']}</s>" for turn in row["messages"])
