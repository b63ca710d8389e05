"""Asks a fine-tuned model a question: python examples/chat.py runs/chat/model QUESTION"""

import logging
import sys

import transformers


def main(folder: str, question: str) -> None:
    logging.disable(logging.WARNING)  # torchao warns as `transformers` imports it.
    transformers.logging.disable_progress_bar()
    reply = transformers.pipeline("text-generation", folder)(
        [{"role": "user", "content": question}], do_sample=False
    )
    print(reply[0]["generated_text"][-1]["content"])


if __name__ == "__main__":
    main(*sys.argv[1:])
