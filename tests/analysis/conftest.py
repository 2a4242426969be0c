import json

import pytest

from orchestrator.cli import main


@pytest.fixture
def study(capsys):
    """Runs a command, and returns what it printed: parsed, with `--json`."""

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        printed = capsys.readouterr()
        assert stop.value.code == code, printed.err
        if "--json" in arguments and code != 2:
            return json.loads(printed.out, parse_constant=pytest.fail)
        return printed.out + printed.err

    return run


@pytest.fixture
def column(tmp_path):
    """Writes a table of A>C variants at positions from 1, with the columns given."""

    def write(file, start=1, **columns):
        rows = enumerate(zip(*columns.values(), strict=True), start)
        lines = [["chrom", "pos", "ref", "alt", *columns], *([1, n, "A", "C", *r] for n, r in rows)]
        (tmp_path / file).write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
        return tmp_path / file

    return write
