"""Makes one Ctrl-C enough. Python drops a KeyboardInterrupt that lands in a finalizer, and some libraries do too."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

REPEAT_SECONDS = 1.0


@contextlib.contextmanager
def insistent_interrupts() -> Iterator[None]:
    """After a Ctrl-C, raise KeyboardInterrupt again and again until one leaves the block, sparing its clean-up."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    left, is_repeat = threading.Event(), threading.Event()

    def remind() -> None:
        if not left.wait(REPEAT_SECONDS):
            is_repeat.set()
            _thread.interrupt_main()

    def on_interrupt(*_: object) -> None:
        repeated = is_repeat.is_set()
        is_repeat.clear()
        threading.Thread(target=remind, daemon=True).start()
        if not (repeated and isinstance(sys.exc_info()[1], KeyboardInterrupt)):
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        left.set()
        if signal.getsignal(signal.SIGINT) is on_interrupt:  # a command may have set its own
            signal.signal(signal.SIGINT, signal.default_int_handler)
