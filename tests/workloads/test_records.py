import errno
import fcntl
from concurrent.futures import ThreadPoolExecutor

from tests.workloads.jobs import recorded
from workloads import records


def test_a_line_torn_at_any_byte_is_dropped(tmp_path):
    path = tmp_path / records.RECORDS_FILE
    first, second = (records.encode({"kind": "exon", "index": index}) for index in (0, 1))
    for cut in range(len(second)):
        path.write_bytes(first + second[:cut])
        assert [record["index"] for record in records.read(path, "exon")] == [0]
        records.drop_torn_line(path)
        records.append(path, "exon", index=2)
        assert [record["index"] for record in recorded(tmp_path)] == [0, 2]


def test_reading_is_by_kind_and_passes_over_damage(tmp_path):
    path = tmp_path / records.RECORDS_FILE
    records.append(path, "done", workload="scoring")
    records.append(path, "failed", message='"kind":"done"')
    records.append(path, "done", workload="exons")
    path.write_bytes(path.read_bytes().replace(b"scoring", b"sXoring"))
    assert [record["workload"] for record in records.read(path, "done")] == ["exons"]


def test_writers_share_a_file_that_cannot_be_locked(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def write(index):
        records.append(path, "exon", index=index, embedding="x" * 250 * index)

    monkeypatch.setattr(fcntl, "flock", refuse)
    path = tmp_path / records.RECORDS_FILE
    records.drop_torn_line(path)
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(write, range(400)))
    assert sorted(record["index"] for record in recorded(tmp_path)) == list(range(400))
