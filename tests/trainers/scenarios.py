"""Runs a program's scenarios in one process, since importing a trainer is most of the cost. Each is still one test."""

import ast
import asyncio
import json
import traceback

PREFIX = "check_"


def names_in(program):
    """Read without importing, which only the trainer's environment can do."""
    functions = (node for node in ast.parse(program.read_text()).body if isinstance(node, ast.AsyncFunctionDef))
    return [function.name for function in functions if function.name.startswith(PREFIX)]


def run_all(namespace, only=()):
    """Prints one line of JSON: for each scenario `passed`, or its traceback."""
    outcomes = {}
    for name in only or [name for name in namespace if name.startswith(PREFIX)]:
        try:
            asyncio.run(asyncio.wait_for(namespace[name](), 900))
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(f"\n{json.dumps(outcomes)}")


def outcomes_in(printed):
    return json.loads(printed.splitlines()[-1])
