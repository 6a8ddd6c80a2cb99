"""Runs in the engine's environment: reads replies as JSON, and prints the calls that vLLM's parsers find in each."""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager


def read_all(case):
    tokenizer = AutoTokenizer.from_pretrained(case["model"])
    request = ChatCompletionRequest(messages=[], tools=case["tools"], tool_choice="auto")
    parser = ParserManager.get_parser(*case["parsers"], enable_auto_tools=True, tokenizer=tokenizer)

    def read(text):
        ids = tokenizer.encode(text, add_special_tokens=False)
        fresh = parser(tokenizer, request.tools, chat_template_kwargs=case["kwargs"])
        _, _, calls = fresh.parse(text, request, enable_auto_tools=True, model_output_token_ids=ids)
        return [(call.name, call.arguments) for call in calls or []]

    return [read(text) for text in case["texts"]]


if __name__ == "__main__":
    # vLLM logs to stdout, so the results go to a file.
    Path(sys.argv[1]).write_text(json.dumps({name: read_all(case) for name, case in json.load(sys.stdin).items()}))
