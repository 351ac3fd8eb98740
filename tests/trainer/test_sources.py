"""The trainer sends a version once, and nobody depends on a slow sampler."""

from tunix_trainer.weights.sources import Member, Sources

SIZE = 10**8


def crowd(count, seconds=1):
    sources = Sources()
    sources.members = [Member(f"sampler:{n}", 0, seconds=seconds) for n in range(count)]
    return sources, sources.members


def begin(sources, member, now, version=1, size=SIZE, **keys):
    """Assigns a source, and has the member say that it is downloading. Returns the source."""
    transfer = sources.assign(member, version, size, now, **keys)
    member.version = version
    return transfer.peer


def test_samplers_form_one_chain_from_the_trainer():
    sources, members = crowd(16)
    assert [begin(sources, member, now=0) for member in members] == [None, *members[:-1]]


def test_a_sampler_that_was_just_told_is_waited_for_but_not_for_long():
    sources, (silent, other, _) = crowd(3)
    sources.assign(silent, 1, SIZE, now=0)
    assert sources.assign(other, 1, SIZE, now=0.5) is None
    assert sources.assign(other, 1, SIZE, now=2).peer is None


def test_an_overdue_download_is_not_a_source():
    sources, (stuck, other, _) = crowd(3)
    begin(sources, stuck, now=0)
    assert stuck.transfer.patience == 4
    assert begin(sources, other, now=5) is None


def test_a_holder_takes_one_more_download_beside_an_overdue_one():
    sources, (holder, *others) = crowd(4)
    holder.version = 1
    assert [begin(sources, one, now=5 * n) for n, one in enumerate(others)] == [
        holder,
        holder,
        None,
    ]


def test_a_sampler_that_was_slow_is_no_source_for_a_quick_one():
    sources, (slow, quick, _) = crowd(3)
    slow.seconds = 60
    begin(sources, slow, now=0)
    assert begin(sources, quick, now=0) is None


def test_slow_samplers_serve_one_another():
    sources, (first, second, *_) = crowd(5)
    first.seconds = second.seconds = 60
    assert [begin(sources, member, now=0) for member in (first, second)] == [None, first]


def test_a_source_that_failed_is_not_named_again_and_its_victim_is_not_taken_for_slow():
    sources, (holder, first, second) = crowd(3)
    holder.version = 1
    assert begin(sources, first, now=0) is holder
    sources.end_transfer(first, 1, now=60, failed=True)
    assert begin(sources, second, now=60) is first


def test_a_source_that_moved_on_is_named_for_its_new_version():
    sources, (holder, first, second) = crowd(3)
    holder.version = 1
    begin(sources, first, now=0)
    holder.version = 2
    sources.end_transfer(first, 0, now=1, failed=True)
    assert begin(sources, second, now=1, version=2) is holder


def test_a_sampler_that_passes_nothing_on_is_not_waited_for():
    sources, (private, other) = crowd(2)
    private.address = ""
    sources.assign(private, 1, SIZE, now=0)
    assert begin(sources, other, now=0) is None


def after_a_difference():
    """One sampler has taken version 1 in a tenth of a second. A full copy takes 20."""
    sources, (holder,) = crowd(1)
    begin(sources, holder, now=0, size=20 * SIZE, in_full=False)
    sources.end_transfer(holder, 1, now=0.1, failed=False)
    sources.members.append(Member("newcomer", 0))
    return sources, sources.members


def test_a_newcomer_is_not_hurried_by_the_time_that_a_difference_takes():
    sources, (holder, newcomer) = after_a_difference()
    assert begin(sources, newcomer, now=1, size=20 * SIZE) is holder
    assert newcomer.transfer.patience > 20


def test_a_difference_is_not_fetched_from_a_newcomers_full_copy():
    sources, (holder, newcomer) = after_a_difference()
    begin(sources, newcomer, now=1, version=2, size=20 * SIZE)
    assert begin(sources, holder, now=1, version=2, size=20 * SIZE, in_full=False) is None


def test_samplers_take_turns_to_switch():
    sources = Sources()
    assert [sources.book_turn(2, now) for now in (10, 10, 11, 30)] == [0, 2, 3, 0]
