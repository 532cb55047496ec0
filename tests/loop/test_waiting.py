from sweepfleet.orchestrator.batch.loop.waiting import Waiter, WaitingLine
from tests.capacity.helpers import GB, shape


def waiting(**sizes):
    line = WaitingLine()
    for position, (name, size) in enumerate(sizes.items()):
        line = line.plus(Waiter((), -size, position, name, shape(memory=GB if size < 100 else 4 * GB)))
    return line


def test_a_lane_takes_the_largest_subset_that_fits_it():
    line = waiting(small=1, huge=500, medium=50)

    assert line.next_for(shape(memory=4 * GB)).checksum == "huge"
    assert line.next_for(shape(memory=GB)).checksum == "medium"


def test_a_lane_prefers_data_on_its_node_and_leaves_what_another_lane_is_fetching():
    line = waiting(small=1, medium=50, large=90)

    assert line.next_for(shape(), here={"small"}).checksum == "small"
    assert line.next_for(shape(), elsewhere={"large"}).checksum == "medium"


def small_ones(*positions):
    waiters, line = [Waiter((), -1, position, "", shape(), seconds=1) for position in positions], WaitingLine()
    for waiter in waiters:
        line = line.plus(waiter)
    return waiters, line


def test_a_block_leaves_the_line_without_a_look_at_those_behind_it():
    (first, second, last), line = small_ones(0, 1, ["looking this one up would raise"])

    assert list(line.minus(first, second)) == [last]


def test_small_subsets_leave_from_anywhere_in_the_line():
    waiters, line = small_ones(0, 1, 2, 3)

    assert [each.position for each in line.minus(waiters[0], waiters[2])] == [1, 3]
    assert not line.minus(*reversed(waiters))
