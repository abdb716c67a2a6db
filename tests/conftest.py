import gc
import os
import signal

# Two test processes share two cores, and child processes inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
gc.set_threshold(20_000)  # by default the collector walks torch and transformers so often that it slows the suite
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def pytest_collection_finish(session):
    """Under `-k`, a child process runs only the cases that were chosen."""
    for item in session.items if session.config.option.keyword else ():
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "case" in params and hasattr(params.get("launch"), "selected"):
            params["launch"].selected.add(params["case"])
