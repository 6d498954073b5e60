"""Makes Ctrl-C stop a command cleanly, whatever code it lands in."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator

RETRY_SECONDS = 0.05


@contextlib.contextmanager
def plain_interrupts() -> Iterator[None]:
    """Raises KeyboardInterrupt also where it was wrapped in another error, or ignored.

    JAX wraps one that lands in its comparison of pytrees. Python ignores one in a finalizer, or in JAX's callback for
    the garbage collector.
    """
    usual_hook = sys.unraisablehook

    def retry(ignored: "sys.UnraisableHookArgs") -> None:
        if ignored.exc_type is KeyboardInterrupt:
            threading.Timer(RETRY_SECONDS, _thread.interrupt_main).start()  # at once, it would land in this hook
        else:
            usual_hook(ignored)

    sys.unraisablehook = retry
    try:
        yield
    except Exception as error:
        if _follows_interrupt(error):
            raise KeyboardInterrupt from None
        raise
    finally:
        sys.unraisablehook = usual_hook


def _follows_interrupt(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None
