"""Small programs whose bytes, FLOPs and seconds can be worked out on paper."""

import base64

import pytest

from tunix_trainer.planning.cost import cost_of
from tunix_trainer.planning.speeds import PRODUCT_SHARE, SPEEDS, DeviceSpeed

# Each second it makes 1,000 FLOPs of products and takes in 100 bytes. Memory costs nothing.
SPEED = DeviceSpeed(1000 / PRODUCT_SHARE, float("inf"), link_bytes=50, matrix_unit=128)
FOUR = "replica_groups=[2,4]<=[8]"
# 600 bytes come in, in 6 s. Then 2 x 5 x 20 x 20 = 4,000 FLOPs take 4 s.
LAYER = [
    "%x = bf16[5,20]{1,0} parameter(0)",
    "%shard = bf16[5,20]{1,0} parameter(1)",
    f"%whole = bf16[20,20]{{1,0}} all-gather(%shard), {FOUR}, dimensions={{0}}",
    "ROOT %y = bf16[5,20]{1,0} dot(%x, %whole), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
]
LOOP = ["ROOT %loop = (s32[], f32[]) while(%start), condition=%test, body=%body"]


def program(main, **others):
    parts = {f"%{name}": lines for name, lines in others.items()}
    parts["ENTRY %main"] = ["%start = (s32[], f32[]) parameter(9)", *main]
    return "HloModule example\n\n" + "".join(
        f"{name} () -> () {{\n  " + "\n  ".join(lines) + "\n}\n\n" for name, lines in parts.items()
    )


def below(limit):
    return [
        "%state = (s32[], s32[]) parameter(0)",
        "%three = s32[] constant(3)",
        f"ROOT %more = pred[] compare(%state#0, {limit}), direction=LT",
    ]


@pytest.mark.parametrize(
    ("lines", "received"),
    [
        ([f"%y = f32[400]{{0}} all-gather(%x), {FOUR}"], 1200),
        (["%y = f32[200]{0} all-gather(%x), replica_groups={{0,1},{2,3}}"], 400),
        (["%y = f32[400]{0} all-gather(%x), replica_groups=mesh['a'=2,'b'=4] {'b'}"], 1200),
        (["%y = f32[800]{0} all-gather(%x), replica_groups=mesh['a'=2,'b'=4] {'a','b'}"], 2800),
        (["%y = f32[200]{0} all-gather(%x), replica_groups=mesh['a'=8] {'a':(1)2}"], 400),
        ([f"%y = f32[25]{{0}} reduce-scatter(%x), {FOUR}"], 300),
        ([f"%y = f32[100]{{0}} all-reduce(%x), {FOUR}"], 600),
        ([f"%y = f32[100]{{0}} all-reduce(%x), {FOUR}", "%z = f32[25]{0} dynamic-slice(%y)"], 300),
        ([f"%y = (f32[100]{{0}}, pred[100]{{0}}) all-to-all(%x, %x), {FOUR}"], 375),
        (["%y = f32[100]{0} collective-permute(%x), source_target_pairs={{0,1},{1,0}}"], 400),
    ],
)
def test_a_collective_counts_what_comes_from_other_devices(lines, received):
    text = program(["%x = f32[100]{0} parameter(0)", *lines])
    assert cost_of(text, SPEED).interconnect_bytes == received


def test_a_loop_counts_each_turn_and_can_hide_its_collectives_behind_its_products():
    cost = cost_of(program(LOOP, test=below("%three"), body=LAYER), SPEED)
    assert (cost.interconnect_bytes, cost.product_flops) == (3 * 600, 3 * 4000)
    assert (cost.no_overlap, cost.best_overlap) == pytest.approx((3 * (6 + 4), 3 * 6))
    assert not cost.uncounted


def test_the_slowest_branch_is_taken_and_its_collectives_are_not_hidden():
    body = ["ROOT %chosen = f32[] conditional(), branch_computations={%layer, %nothing}"]
    nothing = ["ROOT %zero = f32[] constant(0)"]
    text = program(LOOP, test=below("%three"), body=body, layer=LAYER, nothing=nothing)
    cost = cost_of(text, SPEED)
    assert cost.no_overlap == cost.best_overlap == pytest.approx(3 * (6 + 4))


def test_a_loop_whose_length_is_data_may_say_how_long_it_usually_is():
    def cost(name):
        loop = [f'{LOOP[0]}, metadata={{op_name="{name}"}}']
        return cost_of(program(loop, test=below("%state#1"), body=LAYER), SPEED)

    named, inside_it = cost("jvp(usually_7_turns)/while"), cost("usually_7_turns/while/body/while")
    assert (named.product_flops, named.uncounted) == (7 * 4000, set())
    assert inside_it.product_flops == 4000 and inside_it.uncounted


@pytest.mark.parametrize(
    ("result", "other", "summed"), [("[10,3]", "[4,6,3]", 1), ("[4,6,3]", "[10,3]", 0)]
)
def test_a_grouped_product_counts_each_row_once(result, other, summed):
    lines = [
        "%rows = bf16[10,6] parameter(0)",
        f"%other = bf16{other} parameter(1)",
        f"%y = bf16{result} ragged-dot(%rows, %other), lhs_contracting_dims={{{summed}}}, "
        "lhs_ragged_dims={0}",
    ]
    assert cost_of(program(lines), SPEED).product_flops == 2 * 10 * 6 * 3


def test_a_scatter_into_what_a_loop_carries_moves_only_its_updates():
    def moved(table):
        lines = [f"%table = f32[1000] {table}", "%more = f32[10] parameter(1)"]
        lines.append("%sum = f32[1000] scatter(%table, %start, %more)")
        speed = DeviceSpeed(1, memory_bytes=1, link_bytes=1, matrix_unit=128)
        return cost_of(program(lines), speed).no_overlap

    assert moved("parameter(0)") == 3 * 40 and moved("constant(0)") > 4000


def test_what_cannot_be_counted_is_named():
    kernel = '%other = f32[8]{0} custom-call(), custom_call_target="tpu_custom_call"'
    cost = cost_of(program([kernel, *LOOP], test=below("%state#1"), body=LAYER), SPEED)
    assert cost.product_flops == 4000
    loop, unknown_kernel = sorted(cost.uncounted, reverse=True)
    assert "depends on the data" in loop and "kernel" in unknown_kernel


@pytest.mark.parametrize(
    ("name", "products", "queries", "keys", "tiles"),
    [
        ("tree_attention_forward", 2, 512, 512, 1 + 2 + 3 + 4),
        ("tree_attention_fused", 5, 1024, 1024, 1 + 2),
        ("tree_attention_fused", 5, 512, 1024, 1 + 1 + 2 + 2),
    ],
)
def test_a_kernels_steps_follow_from_its_own_grid_and_blocks(name, products, queries, keys, tiles):
    blocks = ", ".join(f"{{window_bounds = array<i64: 1, {n}, 128>}}" for n in (queries, keys))
    grid = f"iteration_bounds = array<i64: 2, {-(2**63)}, 4>, window_params = [{blocks}]"
    body = base64.b64encode(f'"example.kernel"() {{{grid}}} : () -> ()'.encode()).decode()
    lines = [
        "%q = bf16[8,2048,128]{2,1,0} parameter(0)",
        '%out = bf16[8,2048,128]{2,1,0} custom-call(%q), custom_call_target="tpu_custom_call", '
        f'metadata={{op_name="{name}/pallas_call"}}, backend_config={{"body":"{body}"}}',
    ]
    cost = cost_of(program(lines), SPEEDS["v6e"])
    assert (cost.kernel_calls, cost.kernel_steps) == ({name: 1}, 8 * tiles)
    assert cost.attention_flops == 8 * tiles * products * 2 * queries * keys * 128
    # A head of 128 fills half of a v6e's matrix unit.
    assert cost.seconds["attention"] > cost.attention_flops / (918e12 / 2)
