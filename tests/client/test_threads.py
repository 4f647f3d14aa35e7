import threading
from queue import SimpleQueue

import pytest

from steerq._threads import Threads


def thread_that_runs_next(threads):
    ran = SimpleQueue()
    threads.run(lambda: ran.put(threading.current_thread()))
    return ran.get(timeout=20)


def until_idle(threads):
    assert threads._idle.acquire(timeout=20)
    threads._idle.release()


def test_an_idle_thread_takes_the_next_work_until_it_is_dismissed(monkeypatch):
    monkeypatch.setattr("steerq._threads._LINGER_SECONDS", 60)
    threads = Threads()
    first = thread_that_runs_next(threads)
    until_idle(threads)
    assert thread_that_runs_next(threads) is first
    until_idle(threads)
    threads.dismiss_idle()
    first.join(timeout=20)
    assert not first.is_alive()


@pytest.mark.parametrize("linger", [0, 0.001])
def test_no_work_waits_for_other_work_while_threads_come_and_go(monkeypatch, linger):
    monkeypatch.setattr("steerq._threads._LINGER_SECONDS", linger)
    threads, together = Threads(), threading.Barrier(5, timeout=20)
    for _ in range(200):
        for _ in range(4):
            threads.run(together.wait)
        together.wait()
    assert not together.broken
