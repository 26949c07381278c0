"""The prompt of `run --chat`, with line editing and a history that is kept only in memory."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent


def typed_messages() -> Iterator[str]:
    """Yield messages until Ctrl-D. With bracketed paste, pasted lines stay in one message."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-@")  # A terminal turns a Ctrl-D that is typed during a reply into this.
    def leave(event: KeyPressEvent) -> None:
        if not event.current_buffer.text:
            event.app.exit(exception=EOFError)

    session = PromptSession[str]("> ", key_bindings=keys)
    while True:
        try:
            message = session.prompt().strip()
        except (EOFError, KeyboardInterrupt):
            return
        if message:
            yield message
