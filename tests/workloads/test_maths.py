import pytest

from tests.support.workloads import serving
from tunix_common.errors import InputError
from tunix_common.workloads import MathEnvironment

pytestmark = pytest.mark.slow
GSM8K = {
    "question": "A crate holds 25 figs. How many are in 50?",
    "answer": "25*50=1250\n#### 1,250",
}


async def test_an_equal_answer_is_paid_however_it_is_written(extra):
    extra("math_verify")
    async with serving(MathEnvironment) as served:
        episode = await served.begin(GSM8K)
        assert "figs" in episode.seen and "250" not in episode.seen
        await episode.finish()
        for reply, reward in [
            (r"25 times 50 is \boxed{1250}.", 1),
            ("The answer is 1,250 figs.", 1),
            (r"\boxed{1251}", 0),
            (r"<think>\boxed{1250}</think>No idea.", 0),
            ("", 0),
            (r"\boxed{9^{9^{9^{9}}}}", 0),
            (r"\boxed{\frac{2500}{2}}", 1),
        ]:
            assert await served.reward(GSM8K, reply) == reward, reply
        assert await served.reward({"problem": "Halve 1.", "answer": r"\frac12"}, "$0.5$") == 1


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (4e-06, r"4 \times 10^{-6}", r"4e - 6"),
        ("6.02e23", r"6.02 \times 10^{23}", "6.02"),
        ("0.002", "2e-3", "2e3"),
        ("1 + 2e", "2e+1", "20"),
        ("0.00000002", r"\frac{1}{50000000}", "0.00000003"),
        ("0", "0.0", "0.0000001"),
        (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{98}}"),
        ("(0.0000001, 2)", "(10^{-7}, 2)", "(0.0000002, 2)"),
        (r"\frac{1}{30}", "0.033333", "0.03"),
        (["12"], "12", "1"),
        ({"style": "rule", "ground_truth": "12"}, "12", "1"),
        ("{'ground_truth': ['12'], 'style': 'rule'}", "12", "1"),
    ],
)
def test_answers_as_data_sets_write_them(extra, answer, right, wrong):
    extra("math_verify")
    environment = MathEnvironment({"question": "?", "answer": answer})
    environment.reset()
    assert [environment.step(rf"\boxed{{{reply}}}")[1] for reply in (right, wrong)] == [1, 0]


def test_a_row_in_verls_layout_is_shown_as_messages():
    row = {"prompt": [{"role": "user", "content": "1+1?"}], "reward_model": {"ground_truth": 2}}
    observation, _ = MathEnvironment(row, instructions="Box it.").reset()
    assert observation == {"prompt": [{"role": "user", "content": "1+1?\nBox it."}]}


@pytest.mark.parametrize("answer", [{"value": 2}, [1, 2], {"ground_truth": None}])
def test_an_answer_that_is_not_one_value_is_refused(answer):
    with pytest.raises(InputError, match="one text or number"):
        MathEnvironment({"question": "?", "answer": answer}).reset()
