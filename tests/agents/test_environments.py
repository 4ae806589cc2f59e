from functools import partial

import pytest

from evograft import InputError, Task
from evograft.environments.base import replayed
from evograft.environments.browser import Website
from evograft.environments.crafting import Crafting
from evograft.environments.gym import Gym
from evograft.environments.shop import Shop
from tests.agents.stage import agent, sent


def played(calls, environment, task):
    return agent([*(f"Call: {call}" for call in calls), "Answer: ok"], environment).solve(task)


def test_every_shop_task_is_done_by_its_gold_and_not_by_doing_nothing():
    for task in Shop().tasks():
        with replayed(Shop, task) as shop:
            assert shop.evaluate(task, "").reward == 0
            for name, arguments in task.gold:
                shop.step(name, arguments)
            assert shop.evaluate(task, "").reward == 1


def test_the_shop_takes_any_way_to_the_state_and_no_other_change():
    task = next(each for each in Shop().tasks() if "kettle stock up to 10" in each.prompt)
    short = task.gold[0][1]["units"]
    calls = ["add_stock('kettle', 1)", "refund_order(102)", f"add_stock('kettle', {short - 1})"]
    assert played(calls, Shop, task).score.reward == 1
    assert "should be" in played([*calls, "cancel_order(101)"], Shop, task).score.feedback
    assert played(['find_orders("\' OR 1=1 --")'], Shop, task).actions[0].result == "[]"


def test_a_state_is_returned_to_by_replay():
    task = Task("Get 1 table.", {"table": 1})
    calls = ["gather('stone')", "gather('wood', 4)", "craft('plank', 4)", "craft('table')"]
    done = played(calls, Crafting, task)
    assert [each.failed for each in done.actions] == [True, False, False, False]
    assert done.score.reward == 1
    with replayed(Crafting, task, done.actions[:3]) as world:
        assert "You hold: 4 plank." in world.observe()
        assert world.evaluate(task, "").reward == 0


def test_the_example_of_a_call_in_text_names_a_real_tool():
    solver = agent(["Answer: ok"], Shop)
    solver.solve(Task("Look."))
    assert 'Call: add_stock(product="...", units=...)' in sent(solver)[0]


def test_a_trace_opens_with_what_the_agent_saw_at_the_start():
    solver = agent(["move(2)", "Answer: ok"], partial(Gym, "FrozenLake-v1", is_slippery=False))
    trace = solver.run("", Task("Go.")).trace
    assert trace.startswith("At the start: [S]FFF\nFHFH\nFFFH\nHFFG\nmove(action=2) -> (Right)")


def test_a_gymnasium_game_is_played_to_its_end_and_repeats_by_its_seed():
    names = "left", "down", "right", "up"
    lake = partial(Gym, "FrozenLake-v1", actions=names, is_slippery=False, render_mode="ansi")
    way = ["north", "down", "down", "right", "down", "right", "right"]
    solver = agent([f"move({each})" for each in way], lake)
    done = solver.solve(solver.tasks()[0])
    assert (done.score.reward, done.actions[0].failed, len(sent(solver))) == (1, True, 7)
    first, second = (played(["move(1)"] * 19, "gym:CartPole-v1", Task("Go.")) for _ in range(2))
    assert first == second
    assert first.score.reward == pytest.approx(len(first.actions) / 475)
    swing = partial(Gym, "Pendulum-v1", returns=(-100, 0))
    actions = played(["move([0.5])", "move([9])"], swing, Task("Go.")).actions
    assert [each.failed for each in actions] == [False, True]
    with pytest.raises(InputError, match="cannot make"):
        Gym("Nope-v1")
    with pytest.raises(InputError, match="returns="):
        Gym("CartPole-v1", returns=(1, 1))


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_each_classic_and_toy_game_runs_by_its_name_and_stopping_at_once_scores_nothing():
    import gymnasium

    families = "classic_control", "toy_text"
    specs = gymnasium.registry.values()
    names = [each.id for each in specs if any(f in str(each.entry_point) for f in families)]
    assert len(names) == 12
    for name in names:
        solver = agent(["Answer: I stop."], f"gym:{name}")
        assert solver.solve(Task("Go.")).score.reward == 0
        assert len(Gym(name).tools()[0].description) > 80, name


def test_a_game_with_a_map_shows_it_and_where_the_player_is():
    with replayed(partial(Gym, "FrozenLake-v1"), Task("Go.")) as lake:
        assert lake.observe() == "[S]FFF\nFHFH\nFFFH\nHFFG"
    with replayed(partial(Gym, "Taxi-v4"), Task("Go.", fields={"seed": 1})) as taxi:
        assert "| : :[ ]: : |" in taxi.observe()
        assert taxi.observe().endswith("The passenger is at B, and is going to R.")
    way = ["move(0)", *["move(1)"] * 11, "move(2)"]
    assert played(way, "gym:CliffWalking-v1", Task("Go.")).score.reward == 1
    assert played(way[:-1], "gym:CliffWalking-v1", Task("Go.")).score.reward == 0


@pytest.mark.slow
def test_the_website_is_worked_in_a_real_browser_and_cannot_be_left():
    title = '<b>Bees</b> & "wasps"/?'
    calls = ["click('New book')", f"fill('Title', {title!r})", "select('Shelf', 'Attic')"]
    calls += ["select('Shelf', 'Reading')", "click('Save')", "click('Tides')", "click('Remove')"]
    calls += [f"click({title!r})", "open('file:///')", "click('Nothing')", "open('/')"]
    done = played(calls, Website, Task("Tidy up.", {title: "Reading", "Tides": None}))
    assert [n for n, each in enumerate(done.actions) if each.failed] == [2, 8, 9]
    assert done.score.reward == 1
    with replayed(Website, Task("Again.")) as site:
        assert "Tides" in site.observe()
