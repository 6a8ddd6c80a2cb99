"""A tool that takes free text, which a model sees as a function with one argument."""

import json

ARGUMENT = "input"
PARAMETERS = {
    "type": "object",
    "properties": {ARGUMENT: {"type": "string", "description": "The tool's whole input, as free text."}},
    "required": [ARGUMENT],
}


def text_of(arguments: str) -> str:
    """What the harness gets of a JSON object. Where the model wrote other arguments, it gets them as they are."""
    text = json.loads(arguments).get(ARGUMENT)
    return text if isinstance(text, str) else arguments
