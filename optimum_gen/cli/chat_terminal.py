"""The interactive side of `optimum-gen chat`: line editing, slash commands and Ctrl-C."""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Iterator

from optimum_gen.cli.chat_answer import Answerer
from optimum_gen.cli.chat_history import History
from optimum_gen.cli.terminal import harmless, note
from optimum_gen.errors import GenerationError, InputError

PROMPT, CONTINUATION = ">>> ", "... "
SLASH_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)  # so a message may begin with a path
ENDINGS = ("exit", "quit", "bye")
HELP = """\
/clear        forget the chat so far, but keep the system prompt
/system TEXT  set the system prompt; alone, it shows the present one
/retry        answer the last message again
/undo         take back the last message and its answer
/save FILE    write the chat to a new file, as one line of JSON
/exit         end the chat, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on in the next one.
To send a message that begins with a command's name, put a space before it."""


def converse(model_name: str, history: History, answerer: Answerer) -> None:
    """Read and answer messages until the user ends the chat."""
    _edit_lines()
    generator = answerer.generator
    note(f"{model_name}, in {generator.options.precision} on {generator.device.name}.")
    note("Ctrl-C stops an answer, Ctrl-D ends the chat, and /help lists the commands.")
    with _CtrlC() as ctrl_c:
        chat = _Chat(history, answerer, ctrl_c)
        while True:
            try:
                with ctrl_c.raising():
                    line = _read_message()
                if not chat.handle(line):
                    return
            except KeyboardInterrupt:
                note("\nCtrl-D or /exit ends the chat.")
            except EOFError:
                print()
                return
            except (InputError, GenerationError) as error:
                print(f"error: {harmless(str(error))}", file=sys.stderr)


class _CtrlC:
    """While it is entered, Ctrl-C only sets `was_pressed`, except within `raising`."""

    def __init__(self) -> None:
        self.was_pressed = self._raises = False

    def __enter__(self) -> "_CtrlC":
        self._previous = signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._previous)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        self.was_pressed, self._raises = False, True
        try:
            yield
        finally:
            self._raises = False

    def _on_signal(self, *_: object) -> None:
        self.was_pressed = True
        if self._raises:
            self._raises = False  # a second press must not escape the code that handles the first
            raise KeyboardInterrupt


class _Chat:
    def __init__(self, history: History, answerer: Answerer, ctrl_c: _CtrlC) -> None:
        self._history, self._answerer, self._ctrl_c = history, answerer, ctrl_c

    def handle(self, line: str) -> bool:
        """Act on what the user typed. Returns whether the chat goes on."""
        command = SLASH_COMMAND.fullmatch(line.rstrip())
        if command is None:
            if line.strip():
                self._ask(line)
        elif command[1] in ENDINGS:
            return False
        else:
            self._run_command(command[1], command[2])
        return True

    def _run_command(self, name: str, argument: str | None) -> None:
        history = self._history
        match name, argument:
            case "help" | "?", None:
                note(HELP)
            case "clear", None:
                history.clear()
                note("The chat is empty.")
            case "system", None:
                note(history.system_prompt or "There is no system prompt of yours. /system TEXT sets one.")
            case "system", text:
                history.system_prompt = text
                note("The system prompt is set.")
            case "retry", None:
                self._retry()
            case "undo", None:
                history.take_back()
                note("The last message and its answer are gone.")
            case "save", str(path):
                self._save(os.path.expanduser(path))
            case _:
                raise InputError(f"/{name} is no command, or is not used like this. /help lists the commands.")

    def _ask(self, message: str) -> bool:
        """Returns whether the chat has gained an exchange."""
        history = self._history
        turn = history.next_turn(message)
        if turn.skipped > history.skipped:
            note(f"[The context is full, so the model no longer sees the first {2 * turn.skipped} messages.]")
        answer = self._answerer.answer(turn, lambda: self._ctrl_c.was_pressed)
        if not answer.content.strip():
            note("[There was no answer, so the message is left out of the chat.]")
            return False
        history.add(turn, answer.content, answer.reasoning)
        return True

    def _retry(self) -> None:
        """The old answer stays unless a new one comes."""
        history = self._history
        exchanges, skipped = list(history.exchanges), history.skipped
        is_replaced = False
        try:
            is_replaced = self._ask(history.take_back())
        finally:
            if not is_replaced:
                history.exchanges, history.skipped = exchanges, skipped

    def _save(self, path: str) -> None:
        line = json.dumps({"messages": self._history.messages()}, ensure_ascii=False)
        try:
            with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{line}\n")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        note(f"The chat is saved in {path}.")


def _edit_lines() -> None:
    """Give `input` line editing and a history, which is kept only in memory. Some builds of Python have neither."""
    with contextlib.suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines make one message


def _read_message() -> str:
    try:
        print()
        lines = [input(PROMPT)]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1].removesuffix("\\")
            lines.append(input(CONTINUATION))
    except UnicodeDecodeError as error:
        raise InputError(f"That line is not {error.encoding} text. Check the terminal's encoding.") from error
    return "\n".join(lines)
