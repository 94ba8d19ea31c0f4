"""Writing old messages into a note, and placing it."""

from agency.messages import Message


def transcribe(message: Message) -> str:
    """Write a message as a line of a transcript."""
    parts = [f"{message.role}: {message.text}"]
    parts += [f"[attached {attachment.media_type}]" for attachment in message.attachments]
    parts += [f"[called {call.name} with {call.arguments}]" for call in message.tool_calls]
    return " ".join(parts)


def after_system_messages(notes: list[Message], messages: list[Message]) -> list[Message]:
    at = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    return messages[:at] + notes + messages[at:]
