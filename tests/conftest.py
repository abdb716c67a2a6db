import gc
import os
import signal

import pytest

# Two test processes share two cores, and child processes inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
gc.set_threshold(20_000)  # by default the collector walks torch and transformers so often that it slows the suite
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    from support import lanes  # imports torch, which reads the variables above

    lanes.mark_slow_tests(items)
    lanes.put_long_files_first(items)


def pytest_collection_finish(session):
    """Under `-k` or `-m`, a child process runs only the cases that were chosen."""
    if not (session.config.option.keyword or session.config.option.markexpr):
        return
    for item in session.items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "case" in params and hasattr(params.get("launch"), "selected"):
            params["launch"].selected.add(params["case"])
