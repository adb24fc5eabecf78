"""Fine-tune a small Hugging Face encoder, and certify it. It needs the extra `text`.

    python text.py texts.csv

The file has the columns `text` and `label`. Without one, 400 support requests are made up.
"""

import random
import sys

import pandas as pd
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    set_seed,
)

import pbprior

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PROBLEMS = {
    "billing": ["I was charged twice", "the invoice is wrong", "no refund came", "my card failed"],
    "delivery": ["the parcel is lost", "the box came open", "no courier came", "tracking stopped"],
}


def made_up(rows: int) -> pd.DataFrame:
    rng = random.Random(0)
    labels = rng.choices(list(PROBLEMS), k=rows)
    texts = [
        f"{rng.choice(['Hello,', 'Sorry, but', 'Once again'])} {rng.choice(PROBLEMS[label])} for "
        f"order {rng.randrange(10**5)}. {rng.choice(['', 'Please help.', 'Who can I call?'])}"
        for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


frame = pd.read_csv(sys.argv[1]) if sys.argv[1:] else made_up(400)
numbers, classes = pd.factorize(frame["label"], sort=True)
tokenizer = AutoTokenizer.from_pretrained(ENCODER)
items = [
    {**tokenizer(text, truncation=True, max_length=128), "labels": number}
    for text, number in zip(frame["text"], numbers.tolist(), strict=True)
]

set_seed(0)  # For the new head.
model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(classes))
certificate = pbprior.certify(
    model, items, collate_fn=DataCollatorWithPadding(tokenizer), pretrained=True
)
print(certificate)
