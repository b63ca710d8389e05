"""Talks to a model that a run has tuned: python examples/chat.py runs/chat/model QUESTION"""

import sys

from transformers import logging, pipeline


def main(folder: str, question: str) -> None:
    logging.disable_progress_bar()
    reply = pipeline("text-generation", folder)(
        [{"role": "user", "content": question}], do_sample=False
    )
    print(reply[0]["generated_text"][-1]["content"])


if __name__ == "__main__":
    main(*sys.argv[1:])
