import json

import pytest


@pytest.fixture
def write_task(tmp_path):
    def write_rows(rows, name="task.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write_rows
