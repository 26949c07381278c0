"""`Reply`: the return type of `Engine.chat`."""

from collections.abc import Iterable

from relufy.engine.text.reply_parser import Part, Segment


class Reply(str):
    """The text of the answer. Any thinking that preceded it is in `reasoning_content`."""

    reasoning_content: str | None = None

    @staticmethod
    def of(segments: Iterable[Segment]) -> "Reply":
        whole = list(segments)
        reply = Reply("".join(each.text for each in whole if each.part is Part.TEXT))
        reply.reasoning_content = "".join(each.text for each in whole if each.part is Part.THINKING) or None
        return reply
