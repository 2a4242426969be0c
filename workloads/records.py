"""`records.jsonl`: a job's only results, as whole lines that each carry a checksum.

Every record has `kind` and `time` (the machine's clock), and by kind:

host     gpu (null on a CPU), gpus, driver, cuda, torch, python
phase    name: weights, gates, scoring, exons, memory or repeat; it lasts until the next phase
weights  name, sha256 (null if generated)
gate     name, passed (null: nothing to check against), summary, and its own measurements
scores   ids, ref, alt (parallel lists), windows (distinct windows behind them), tokens (computed)
exon     index, probability, embedding (base64 of little-endian float32)
memory   length, fits, peak_gib (null on a CPU), seconds
repeat   ids, ref, alt, scored in a fresh process
usage    peak_allocated_gib, peak_sampled_gib, utilisation (percent); any may be absent
done     workload, once all of its records are written
failed   message, retry (whether another machine might do better)
"""

import fcntl
import json
import time
import zlib
from pathlib import Path
from typing import Any

RECORDS_FILE = "records.jsonl"

Record = dict[str, Any]


class DamagedRecordError(ValueError):
    """A whole line does not match its checksum."""


def append(path: Path, kind: str, **fields: object) -> None:
    """Safe to call from several processes at once."""
    line = encode({"kind": kind, "time": time.time(), **fields})
    with path.open("ab") as records:
        fcntl.flock(records, fcntl.LOCK_EX)
        records.write(line)


def encode(record: Record) -> bytes:
    return _framed(json.dumps(record, separators=(",", ":"), allow_nan=False).encode())


def decode(line: bytes) -> Record:
    body = line[len(b'{"crc":"00000000","record":') : -len(b"}\n")]
    if _framed(body) != line:
        raise DamagedRecordError(f"damaged record: {line[:60]!r}")
    record: Record = json.loads(body)
    return record


def _framed(body: bytes) -> bytes:
    return b'{"crc":"%08x","record":%s}\n' % (zlib.crc32(body), body)
