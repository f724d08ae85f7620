import time


def wait_until(condition, what, timeout=60.0):
    """Poll `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Gave up after {timeout:g} s waiting for {what}")
        time.sleep(0.02)
    return result
