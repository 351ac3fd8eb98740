"""The trainer sends a version once, and nobody waits long for a slow sampler."""

from tunix_trainer.weights.sources import Member, Sources

SIZE = 10**8


def crowd(count, seconds=1):
    sources = Sources()
    sources.members = [Member(f"sampler:{n}", 0, None, seconds) for n in range(count)]
    return sources, sources.members


def test_holders_double_in_each_round():
    sources, members = crowd(16)
    peers, rounds = [], []
    while waiting := [member for member in members if member.version != 1]:
        now = len(rounds)
        started = [member for member in waiting if sources.assign(member, 1, SIZE, now)]
        peers += [member.download.peer for member in started]
        for member in started:
            sources.report(member, 1, now + 1)
        rounds.append(len(started))
    assert rounds == [1, 1, 2, 4, 8]
    assert peers.count(None) == 1


def test_an_overdue_download_is_not_waited_for():
    sources, (stuck, other, _) = crowd(3)
    sources.assign(stuck, 1, SIZE, now=0)
    assert sources.assign(other, 1, SIZE, now=2) is None
    assert sources.assign(other, 1, SIZE, now=5).peer is None


def test_a_holder_takes_one_more_download_beside_an_overdue_one():
    sources, (holder, *others) = crowd(4)
    holder.version = 1
    peers = [sources.assign(member, 1, SIZE, now=5 * n).peer for n, member in enumerate(others)]
    assert peers == [holder, holder, None]


def test_a_sampler_that_was_slow_is_neither_waited_for_nor_a_source():
    sources, (slow, first, second) = crowd(3)
    slow.seconds = 60
    sources.assign(slow, 1, SIZE, now=0)
    assert sources.assign(first, 1, SIZE, now=0).peer is None
    sources.report(slow, 1, now=60)
    assert sources.assign(second, 1, SIZE, now=60).peer is None


def test_slow_samplers_wait_for_and_serve_one_another():
    sources, (first, second, *_) = crowd(5)
    first.seconds = second.seconds = 60
    assert sources.assign(first, 1, SIZE, now=0).peer is None
    assert sources.assign(second, 1, SIZE, now=0) is None
    sources.report(first, 1, now=60)
    assert sources.assign(second, 1, SIZE, now=60).peer is first


def test_a_source_that_failed_is_not_named_again():
    sources, (holder, first, second) = crowd(3)
    holder.version = 1
    assert sources.assign(first, 1, SIZE, now=0).peer is holder
    sources.report(first, 0, now=1, failed=True)
    assert sources.assign(second, 1, SIZE, now=1).peer is None


def test_a_source_that_moved_on_is_named_for_its_new_version():
    sources, (holder, first, second) = crowd(3)
    holder.version = 1
    sources.assign(first, 1, SIZE, now=0)
    sources.report(holder, 2, now=1)
    sources.report(first, 0, now=1, failed=True)
    assert sources.assign(second, 2, SIZE, now=1).peer is holder


def test_a_sampler_that_passes_nothing_on_is_not_waited_for():
    sources, (private, other) = crowd(2)
    private.address = ""
    sources.assign(private, 1, SIZE, now=0)
    assert sources.assign(other, 1, SIZE, now=0).peer is None


def after_a_difference(newcomers):
    """One sampler has taken version 1 in a tenth of a second. A full copy takes 20."""
    sources, (holder,) = crowd(1)
    sources.assign(holder, 1, 20 * SIZE, now=0, in_full=False)
    sources.report(holder, 1, now=0.1)
    sources.members += [Member(f"newcomer:{n}", 0) for n in range(newcomers)]
    return sources, sources.members


def test_newcomers_are_not_hurried_by_the_time_that_a_difference_takes():
    sources, (holder, first, second, third) = after_a_difference(newcomers=3)
    assert sources.assign(first, 1, 20 * SIZE, now=1).peer is holder
    assert sources.assign(second, 1, 20 * SIZE, now=20) is None
    sources.report(first, 1, now=21)
    peers = [sources.assign(member, 1, 20 * SIZE, now=21).peer for member in (second, third)]
    assert peers == [holder, first]


def test_a_difference_does_not_wait_for_a_newcomers_full_copy():
    sources, (holder, newcomer) = after_a_difference(newcomers=1)
    sources.assign(newcomer, 2, 20 * SIZE, now=1)
    assert sources.assign(holder, 2, 20 * SIZE, now=3, in_full=False).peer is None
