"""Rearranges a chat until its template shows every message."""

from collections.abc import Collection, Sequence

from optimum_gen.errors import InputError
from optimum_gen.text.chat import Message, Template, Trial, as_string, text_of, try_forms
from optimum_gen.text.history import results_as_user, words_then_calls

INSTRUCTING = ("system", "developer")
NO_RESULT = "The call was interrupted, and has no result."
NO_WORDS = "..."  # some templates refuse an empty turn


def arrange(messages: Sequence[Message], template: Template) -> list[Message]:
    """The messages to give the template. Each step is tried on the whole chat, so the number of renders is bounded."""
    turns, trial = _with_instructions_shown(list(messages), template)
    if trial is None and (orderly := _alternating(_with_paired_results(messages))) != list(messages):
        turns, trial = _with_instructions_shown(orderly, template)
    if trial is None:
        return list(map(as_string, messages))  # so that the template gives its own reason

    if trial.lost:
        separate = try_forms(_in_turns_of_their_own(turns, trial.lost), template)
        if separate is not None and not separate.lost:
            return separate.messages
        first = turns[min(trial.lost)].get("role")
        trial = try_forms(_merged_into_user_turns(turns, trial.lost), template)
        if trial is None or trial.lost:
            raise InputError(f"it leaves out a message of the role {first!r:.40}, and shows no turn that can hold it.")
    return trial.messages


def _with_instructions_shown(turns: list[Message], template: Template) -> tuple[list[Message], Trial | None]:
    trial = try_forms(turns, template)
    for step in (developer_as_system, _one_system_message, _system_as_user):
        if trial is not None and not any(turns[number].get("role") in INSTRUCTING for number in trial.lost):
            break
        if (changed := step(turns)) != turns:
            turns, trial = changed, try_forms(changed, template)
    return turns, trial


def _with_paired_results(messages: Sequence[Message]) -> list[Message]:
    """Each call gets a result, and a result without a call becomes the user's words."""
    turns: list[Message] = []
    waiting: dict[str, str] = {}  # the names of the calls without a result, by id
    for message in messages:
        if message.get("role") == "tool":
            has_call = waiting.pop(message["tool_call_id"], None) is not None
            if has_call:
                turns.append(message)
                continue
            [message] = results_as_user([dict(message)])
        turns += [{"role": "tool", "tool_call_id": key, "name": waiting[key], "content": NO_RESULT} for key in waiting]
        turns.append(message)
        waiting = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
    return turns


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """The user speaks first, and the assistant answers each of the user's turns and each run of results."""
    turns = _one_system_message(developer_as_system(messages))
    runs: list[list[Message]] = []
    for number, message in enumerate(turns):
        role, before = message.get("role"), runs[-1][-1].get("role") if runs else "system"
        if role == "assistant" and not (text_of(message).strip() or "tool_calls" in message) and turns[number + 1 :]:
            message = {**message, "content": NO_WORDS}
        if role == before != "tool" and runs and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
            continue
        if (before, role) in (("system", "assistant"), ("tool", "user")):
            runs.append([{"role": "user" if role == "assistant" else "assistant", "content": NO_WORDS}])
        runs.append([message])
    return [_holding(run[-1], [text_of(message) for message in run]) if run[1:] else run[0] for run in runs]


def developer_as_system(messages: Sequence[Message]) -> list[Message]:
    """`developer` is OpenAI's newer name for the system."""
    return [{**each, "role": "system"} if each.get("role") == "developer" else each for each in messages]


def _one_system_message(messages: Sequence[Message]) -> list[Message]:
    """All of the system's messages, as the first one."""
    instructions = [message for message in messages if message.get("role") == "system"]
    if not instructions:
        return list(messages)
    runs: list[list[Message]] = [instructions]
    follows_gap = False
    for message in messages:
        if message.get("role") == "system":
            follows_gap = True
            continue
        # Two turns of one speaker that now meet become one, since many templates insist that roles alternate.
        if follows_gap and _can_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
        follows_gap = False
    return [_holding(run[0], [text_of(message) for message in run]) if run[1:] else run[0] for run in runs]


def _can_join(first: Message, second: Message) -> bool:
    has_calls = "tool_calls" in first or "tool_calls" in second
    return first.get("role") == second.get("role") != "tool" and not has_calls


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    if system.get("role") != "system":
        return list(messages)
    if rest and rest[0].get("role") == "user":
        return [_holding(rest[0], [text_of(system), text_of(rest[0])]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _in_turns_of_their_own(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """The words beside a tool call become a turn before it. Any other lost message becomes the user's."""
    turns: list[Message] = []
    for number, message in enumerate(messages):
        if number not in lost:
            turns.append(message)
        elif "tool_calls" in message:
            turns += words_then_calls(message)
        else:
            turns.append({"role": "user", "content": _attributed(message)})
    return turns


def _merged_into_user_turns(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """A lost text joins the user's turn before it, or else the first. The system's would lend it authority."""
    shown = [number for number, each in enumerate(messages) if each.get("role") == "user" and number not in lost]
    texts: dict[int, list[str]] = {number: [] for number in shown}
    if not shown:
        return list(messages)
    host = shown[0]
    for number, message in enumerate(messages):
        if number in texts:
            host = number
        if number in texts or number in lost:
            texts[host].append(_attributed(message))
    turns = list(messages)
    for number in lost:  # it stays in its place, since the template may count the turns
        turns[number] = {**messages[number], "content": ""}
    for number, held in texts.items():
        if len(held) > 1:
            turns[number] = _holding(messages[number], held)
    return turns


def _attributed(message: Message) -> str:
    """The text, with its speaker's name if that is not the user."""
    role = message.get("role")
    return text_of(message) if role == "user" else f"{role}: {text_of(message)}"


def _holding(message: Message, texts: list[str]) -> Message:
    return {**message, "content": "\n\n".join(filter(None, texts))}
