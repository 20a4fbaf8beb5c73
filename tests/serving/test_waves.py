import pytest

from gpucast.serving.plan import in_turns, with_evictions


def scheduled_steps(batch, pool_tokens, prompt_tokens, output_tokens):
    """Token by token: requests are admitted in turn while they fit, and the latest is evicted when the pool is full."""
    waiting, running, steps = [prompt_tokens] * batch, [], 0
    while waiting or running:
        while waiting and sum(running) + waiting[0] + len(running) < pool_tokens:
            running.append(waiting.pop(0))
        while sum(running) + len(running) > pool_tokens:
            waiting.insert(0, running.pop())
        running = [size + 1 for size in running if size + 1 < prompt_tokens + output_tokens]
        steps += 1
    return steps


@pytest.mark.parametrize("batch", [12, 20, 64])
@pytest.mark.parametrize(("prompt_tokens", "output_tokens"), [(200, 200), (300, 100), (50, 350)])
def test_the_rounds_of_a_batch_beyond_the_pool_are_near_a_schedulers(batch, prompt_tokens, output_tokens):
    rounds = scheduled_steps(batch, 4100, prompt_tokens, output_tokens) / output_tokens
    assert with_evictions(batch, 4100, prompt_tokens, 400).rounds == pytest.approx(rounds, rel=0.15)


def test_a_batch_that_fits_takes_one_round_and_one_more_request_a_whole_turn():
    assert with_evictions(10, 4100, 200, 400) == in_turns(10, 10) == (1, 10)
    assert in_turns(11, 10) == (2, 11)
