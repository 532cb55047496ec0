from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import Blob
from sweepfleet.orchestrator.batch.work import Waiting, Work
from sweepfleet.orchestrator.fleet.subsets import Subset
from tests.capacity.helpers import GB, shape


def waiting(**sizes):
    queue = Waiting()
    for position, (name, size) in enumerate(sizes.items()):
        work = Work(position, Subset({"region": name}))
        work.snapshot = Snapshot(digest=name, rows=1, memory=size, file=Blob(path=name, size=size, checksum=name))
        work.shape = shape(memory=GB if size < 100 else 4 * GB)
        queue.add(work)
    return queue


def test_a_lane_takes_the_largest_subset_that_fits_it():
    queue = waiting(small=1, huge=500, medium=50)

    assert queue.next_for(shape(memory=4 * GB)).snapshot.digest == "huge"
    assert queue.next_for(shape(memory=GB)).snapshot.digest == "medium"


def test_a_lane_prefers_data_on_its_node_and_leaves_what_another_lane_is_fetching():
    queue = waiting(small=1, medium=50, large=90)

    assert queue.next_for(shape(), here={"small"}).snapshot.digest == "small"
    assert queue.next_for(shape(), elsewhere={"large"}).snapshot.digest == "medium"
