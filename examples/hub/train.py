"""Teach a pretrained text encoder to tell praise from blame. It loads the model by its Hub name."""

import argparse
import itertools

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "book", "concert", "trip"]
WORDS = [["awful", "dull", "poor", "dreadful"], ["great", "lovely", "superb", "delightful"]]

parser = argparse.ArgumentParser()
parser.add_argument("--output-dir", required=True)
parser.add_argument("--resume")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
samples = [
    {**tokenizer(f"The {thing} was {word}."), "label": label}
    for label, words in enumerate(WORDS)
    for thing, word in itertools.product(THINGS, words)
]
trainer = Trainer(
    model=AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2),
    args=TrainingArguments(
        args.output_dir,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=12,
        save_steps=6,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        report_to=[],
    ),
    train_dataset=samples,
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=args.resume)
found = trainer.predict(samples)
print(f"accuracy {(found.predictions.argmax(-1) == found.label_ids).mean():.2f}")
