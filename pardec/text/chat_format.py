"""What a chat template gets besides the messages: `system`, `chat_template` and `template_kwargs`."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pardec.errors import UsageError
from pardec.text.messages import parsed
from pardec.text.prompts.lines import open_text

SHIPPED = {path.stem: path for path in Path(__file__).with_name("chat_templates").glob("*.jinja")}


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """A prompt's own system message and variables come before these.

    Attributes:
        system: The system prompt.
        template: Jinja source, in place of the model's own.
        variables: The template's variables, such as `tools` or `enable_thinking`.
        adds_start_token: Whether the tokenizer adds its start token, which a template otherwise writes itself.
    """

    system: str | None = None
    template: str | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adds_start_token: bool = False

    @classmethod
    def of(cls, system: Any = None, chat_template: Any = None, template_kwargs: Any = None) -> Self:
        """Reads the options as a user gives them."""
        if not isinstance(system, str | None):
            raise UsageError(f"system must be text, not {system!r:.60}.")
        variables = {} if template_kwargs is None else parsed(template_kwargs)
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            example = '{"enable_thinking": false}'
            raise UsageError(f"template_kwargs must be a JSON object, such as '{example}', not {variables!r:.60}.")
        if chat_template is None:
            return cls(system, None, dict(variables))
        if not isinstance(chat_template, str | os.PathLike):
            raise UsageError(f"chat_template must be a file or Jinja source, not {chat_template!r:.60}.")
        is_shipped = chat_template in SHIPPED and not os.path.isfile(chat_template)
        source = _read_template(str(SHIPPED[str(chat_template)]) if is_shipped else os.fspath(chat_template))
        return cls(system, source, dict(variables), adds_start_token=is_shipped)

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def record(self) -> dict[str, Any]:
        """Returns the options as they are stored in JSON, with a digest in place of the template."""
        digest = self.template and f"content {hashlib.sha256(self.template.encode(errors='replace')).hexdigest()[:8]}"
        variables = json.loads(json.dumps(self.variables, default=lambda value: getattr(value, "__name__", str(value))))
        return {"system": self.system, "chat_template": digest, "template_kwargs": variables or None}


def _read_template(given: str) -> str:
    """Takes Jinja source, a file of it, or a tokenizer's JSON file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    try:
        with open_text(Path(given).expanduser(), None) as lines:
            source = "".join(lines)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not Unicode text"
        raise UsageError(
            f"Cannot read the chat template {given}: {reason}. Give a Jinja file, or one of {', '.join(SHIPPED)}."
        ) from None
    if isinstance(stored := parsed(source), Mapping):
        source = str(stored.get("chat_template")) if isinstance(stored.get("chat_template"), str) else ""
    if "messages" not in source:
        raise UsageError(f"{given} is no chat template, since it never reads `messages`. Give a Jinja file that does.")
    return source
