import itertools
import time

from icnjax.data.images import lazy_array
from icnjax.data.images.lazy_array import map_in_threads
from icnjax.errors import UsageError


def test_map_in_threads_yields_results_and_usage_errors_in_order():
    def square_unless_three(number):
        if number == 3:
            raise UsageError("three is invalid")
        return number**2

    results = dict(map_in_threads(square_unless_three, range(6), 2))
    assert list(results) == list(range(6))
    error = results.pop(3)
    assert str(error) == "three is invalid"
    assert error.__traceback__ is None
    assert list(results.values()) == [0, 1, 4, 16, 25]


def test_map_in_threads_consumes_only_its_buffer_of_an_infinite_iterator():
    numbers = itertools.count()
    results = map_in_threads(str, numbers, 4)
    assert next(results) == (0, "0")
    results.close()
    assert next(numbers) == 1 + 4


def test_map_in_threads_cancels_pending_calls_when_closed(monkeypatch):
    monkeypatch.setattr(lazy_array, "_THREAD_COUNT", 1)
    started = []

    def record_call(number):
        started.append(number)
        time.sleep(0.02)

    results = map_in_threads(record_call, range(1000), 1000)
    next(results)
    results.close()
    assert len(started) < 1000
