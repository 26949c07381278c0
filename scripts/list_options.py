"""Print docs/options.md, from the commands' own help."""

from collections import defaultdict
from typing import Any

from typer.main import get_command

from relufy.cli.main import app


def describe(option: Any) -> str:
    flags = " / ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    choices = getattr(option.type, "choices", ())
    notes = [option.help or "", f"One of: {', '.join(choices)}." if choices else ""]
    notes.append("" if option.is_flag or option.default is None else f"Default: {option.default}.")
    return f"- {flags}: {' '.join(filter(None, notes))}"


def main() -> None:
    group: Any = get_command(app)
    takers = defaultdict(list)
    for name, command in group.commands.items():
        for option in command.params:
            if option.param_type_name == "option":
                takers[describe(option)].append(name)
    # An option is listed once, under the set of commands that share it.
    sections = defaultdict(list)
    for line, names in takers.items():
        sections[tuple(names)].append(line)
    print("# Options\n\nEvery command takes a `MODEL`. `scripts/list_options.py` generates this page from `--help`.")
    for commands in sorted(sections, key=len, reverse=True):
        print(f"\n## {'All commands' if len(commands) == len(group.commands) else ', '.join(commands)}\n")
        if len(commands) == 1:
            print(group.commands[commands[0]].help.splitlines()[0] + "\n")
        print("\n".join(sections[commands]))


if __name__ == "__main__":
    main()
