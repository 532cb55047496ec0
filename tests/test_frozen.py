from dataclasses import dataclass
from functools import cached_property

import pytest

from sweepfleet.base.frozen import replace


@dataclass(frozen=True)
class Box:
    width: int
    height: int = 2

    @cached_property
    def area(self):
        return self.width * self.height


def test_a_copy_has_the_changes_and_no_stale_cached_property():
    box = Box(3)
    assert box.area == 6

    wider = replace(box, width=5)

    assert (wider, wider.area, box) == (Box(5), 10, Box(3))


def test_a_mistyped_field_is_refused():
    with pytest.raises(TypeError, match="Box has no field widht"):
        replace(Box(3), widht=5)
