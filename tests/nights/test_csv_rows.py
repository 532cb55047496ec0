"""A CSV file that could be misread stops `run` before any trial, with its line."""

import pytest

from tests.support.workspace import Workspace


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("region,units\n2.1,1\n2.10,2\n", 'line 3, column "region": "2.10" and "2.1" are one number'),
        ("region,units\n+47,1\n47,2\n", 'line 3, column "region": "47" and "+47" are one number'),
        ("region,units\n1/13/2024,1\n2024-01-14,2\n1/15/2024,3\n", 'line 3, column "region": "2024-01-14" is not'),
        ("region\tunits\na\t1.234\na\t980\nb\t12.500\n", 'line 2, column "units": "1.234" may mean 1.234 or 1234'),
        ("region,units\na,5\nb,7\nTotal,12\n", 'line 4, column "region": "Total" looks like a sum'),
    ],
)
def test_run_names_the_doubt_and_trains_nothing(tmp_path, command, trials, content, message):
    workspace = Workspace(tmp_path)
    (tmp_path / "data" / "sales.parquet").unlink()
    workspace.write("data/sales.csv", content)

    assert message in command("run", workspace.write_fleet(), status=2).err
    assert trials == []
