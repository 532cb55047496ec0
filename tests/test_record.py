import pickle

from sweepfleet.cache.store import Blob


def test_records_share_one_empty_set_of_given_fields_and_are_whole_without_it():
    made = Blob(path="a", size=1, checksum="c")
    read = Blob.model_validate_json('{"path": "a", "size": 1, "checksum": "c", "offset": null}')
    changed = made.model_copy(update={"size": 2})

    assert made.model_fields_set is read.model_fields_set
    assert made.model_fields_set == set()
    assert made == read == pickle.loads(pickle.dumps(made)) == changed.model_copy(update={"size": 1})
    assert changed.model_dump() == {"path": "a", "size": 2, "checksum": "c", "offset": None}
