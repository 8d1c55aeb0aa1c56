"""A short fault campaign, every failure point of one cycle, and the checks' negative controls."""

import concurrent.futures

import pytest

from tests.campaign import driver

CONTROLS = {
    "late": ["late"],
    "hang": ["hang"],
    "split": ["split"],
    "unprovoked": ["unprovoked"],
    "leak": ["leak", "slots"],
    "restart": ["restart"],
}


def run(tasks):
    results = driver.run_tasks(tasks, jobs=4)
    print(driver.figures(results))
    assert [result.name for result in results if result.violations] == []
    return results


def count(results, *tags):
    return sum(set(tags) <= set(result.tags) for result in results)


def test_seeds_on_an_old_and_a_new_nccl():
    results = run(driver.seed_tasks(0, 2 * driver.BLOCK) + driver.exit_tasks(0, 2))
    for action in ("error", "delay", "hang", "exit"):
        assert count(results, f"action:{action}", "struck") > 0
    assert count(results, "failed", "restarted") >= 10


def test_every_failure_point_of_one_cycle_on_the_root_and_a_leaf():
    results = run(driver.point_tasks([0, 3]))
    for call in ("ncclCommInitRankConfig", "ncclAllReduce", "ncclCommFinalize", "ncclCommDestroy"):
        assert count(results, f"call:{call}", "failed", "restarted") >= 2
    assert count(results, "struck") > 0.8 * len(results)  # Polls vary in number.


@pytest.fixture(scope="module")
def controls():
    with concurrent.futures.ThreadPoolExecutor(len(CONTROLS)) as pool:
        return dict(
            zip(
                CONTROLS,
                pool.map(lambda name: driver.run_job("control", name), CONTROLS),
                strict=True,
            )
        )


@pytest.mark.parametrize("name", CONTROLS)
def test_a_broken_promise_is_caught(controls, name):
    (result,) = controls[name]
    assert set(CONTROLS[name]) <= {one.partition(":")[0] for one in result.violations}, result
    assert f"--replay=control:{name}" in str(result)
