"""Run the examples of docs/how-to/clients.md as they are written, against `relufy serve` with a real model."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from servers import relufy_server

GUIDE = Path(__file__).parent.parent / "docs/how-to/clients.md"
EXPECTED = "city='Oslo' celsius=17"
TIMEOUT_S = 120  # An agent can loop on a tool for thousands of turns.


def examples() -> dict[str, str]:
    """Return the programs by their headings."""
    return dict(re.findall(r"## (.*)\n\n```python\n((?s:.*?))```", GUIDE.read_text("utf-8")))


def run_example(program: str, url: str) -> str:
    """Return the last line that it prints, which may be that of an exception."""
    variables = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
    variables |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    command = [sys.executable, "-c", program]
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"No answer in {TIMEOUT_S} s."
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=10, help="of each example, since the default settings sample")
    args = parser.parse_args()
    with relufy_server(args.model, "local") as (client, _):
        for name, program in examples().items():
            found = [run_example(program, str(client.base_url)) for _ in range(args.runs)]
            others = [each[:200] for each in found if each != EXPECTED]
            print(f"{name}: {args.runs - len(others)} of {args.runs} right.", *others, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
