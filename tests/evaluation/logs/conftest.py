import json
from pathlib import Path

import pytest

from kenroute.evaluation.sources.logs.importing import import_logs
from kenroute.evaluation.sources.questions.rows import read_rows


@pytest.fixture
def imported(tmp_path):
    def imported(*logs, **options):
        paths = []
        for number, log in enumerate(logs):
            if not isinstance(log, Path):
                text = log if isinstance(log, str | bytes) else "".join(json.dumps(one) + "\n" for one in log)
                log = tmp_path / f"log{number}"
                log.write_bytes(text if isinstance(text, bytes) else text.encode())
            paths.append(log)
        imported.notes = []
        imported.summary = import_logs(paths, out=tmp_path / "rows.jsonl", on_note=imported.notes.append, **options)
        rows = read_rows(tmp_path / "rows.jsonl")
        assert [row.error for row in rows] == [None] * imported.summary["rows"]
        return rows

    return imported
