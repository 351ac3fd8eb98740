"""The games, played from what they show."""

from collections import deque

import pytest

from tests.support.workloads import EXAMPLES, serving
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_common.user_code.loading import load_object
from tunix_common.workloads import GymEnvironment, SokobanEnvironment, TetrisEnvironment

STEPS = {"up": -1j, "down": 1j, "left": -1, "right": 1}
LAKE = {
    "env_id": "FrozenLake-v1",
    "options": {"is_slippery": False},
    "actions": ["left", "down", "right", "up"],
}


def solve(picture):
    """A shortest solution, by breadth-first search under Sokoban's rules."""
    rows = [line.split() for line in picture.splitlines() if line.startswith("#")]
    signs = {complex(x, y): sign for y, row in enumerate(rows) for x, sign in enumerate(row)}
    walls, goals, boxes, (player,) = (
        frozenset(cell for cell in signs if signs[cell] in kind)
        for kind in ("#", "O*S", "X*", "PS")
    )
    waiting, seen = deque([(player, boxes, [])]), set()
    while waiting:
        player, boxes, moves = waiting.popleft()
        if boxes == goals:
            return moves
        for move, step in STEPS.items():
            to = player + step
            if to in walls or (to in boxes and to + step in walls | boxes):
                continue
            state = to, boxes - {to} | {to + step} if to in boxes else boxes
            if state not in seen:
                seen.add(state)
                waiting.append((*state, [*moves, move]))
    raise AssertionError(f"no solution:\n{picture}")


@pytest.mark.parametrize(("size", "boxes", "depth"), [(5, 1, 3), (6, 1, 10), (7, 2, 20)])
def test_every_sokoban_level_is_solved_within_its_depth(size, boxes, depth):
    pictures = set()
    for seed in range(60):
        game = SokobanEnvironment(
            {"seed": seed}, size=size, boxes=boxes, depth=depth, moves_per_turn=20
        )
        pictures.add(picture := game.reset()[0])
        assert 0 < len(moves := solve(picture)) <= depth
        assert game.step(" ".join(moves))[1:3] == (1, True)
    assert len(pictures) > 45


async def test_sokoban_pays_for_a_solution_alone():
    async with serving(SokobanEnvironment) as served:
        episode = await served.begin({"seed": 3})
        moves = solve(episode.seen)
        assert "Reply with" in await episode.say("<think>up</think> Upright.")
        await episode.say(f"Not left. <answer>{' || '.join(moves).title()}</answer>")
        assert episode.outcome.terminated and await episode.finish() == 1
        assert await served.reward({"seed": 3}, " ".join(moves[:-1])) == 0


async def test_tetris_pays_for_cleared_rows_and_ends_when_the_board_is_full():
    async with serving(TetrisEnvironment, width=4, height=4, lines=2, pieces="O") as served:
        assert await served.reward({}, "left drop", "right right right drop") == 1
        episode = await served.begin({})
        await episode.say("drop drop drop")
        assert episode.outcome.terminated and await episode.finish() == 0


def test_a_tetris_piece_turns_clockwise_and_rows_above_a_cleared_one_fall():
    game = TetrisEnvironment(width=4, height=6, pieces="L", lines=4, instructions="")

    def play(moves):
        picture, reward, *_ = game.step(moves)
        return picture.replace(" ", "").split(), reward

    game.reset()
    assert play("rotate")[0][:3] == ["X___", "X___", "XX__"]
    picture, reward = play("drop rotate right right drop")
    assert (picture[3:], reward) == (["____", "#_#_", "#_#_"], 0.25)


async def test_frozen_lake_shows_the_player_and_pays_at_the_goal():
    async with serving(GymEnvironment, **LAKE) as served:
        assert "[S]FFF\nFHFH" in (await served.begin({})).seen
        assert await served.reward({}, "down", "down", "right", "right", "down", "right") == 1
        assert await served.reward({}, "down", "right") == 0
        assert await served.reward({"options": {"desc": ["SG"]}}, "right") == 1


@pytest.mark.parametrize(
    ("cls", "args", "message"),
    [
        (SokobanEnvironment, {"box": 2}, "takes boxes, depth, .* not `box`"),
        (SokobanEnvironment, {"size": 5, "boxes": 9}, "lower `boxes`"),
        (TetrisEnvironment, {"width": "wide"}, "`width` must be a whole number"),
        (GymEnvironment, {"env_id": "FrozenLak-v1"}, "Did you mean"),
        (GymEnvironment, {"env_id": "Pendulum-v1"}, "Discrete"),
        (GymEnvironment, LAKE | {"actions": ["up"]}, "4 different names"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_the_start(cls, args, message):
    with pytest.raises(InputError, match=message):
        cls.start_host(args)


def test_the_ppo_example_charges_for_moves_and_ends_after_ten():
    (environment,) = load_run_file(EXAMPLES / "sokoban-ppo/run.yaml").environments

    def play(*replies):
        game = load_object(environment.cls)({"seed": 3}, **environment.args)
        moves = solve(game.reset()[0])
        return len(moves), [game.step(reply.format(*moves))[1:3] for reply in replies]

    count, lost = play("I pass", "up " * 7, "up " * 5)
    assert lost == [(-0.1, False), (pytest.approx(-0.5), False), (pytest.approx(-0.5), True)]
    _, won = play(*(f"{{{place}}}" for place in range(count)))
    assert won == [(-0.1, False)] * (count - 1) + [(pytest.approx(10.9), True)]
