import logging
import sys

from ainode.cli import logs
from ainode.config import Settings

FORGED = "x\n2026-01-01 00:00:00,000 ERROR ainode: forged\r\x1b[2K\u2028\x85"


def test_no_text_in_a_message_or_traceback_can_pass_for_a_record():
    try:
        raise ValueError(FORGED)
    except ValueError:
        record = logging.makeLogRecord({"msg": "Model %s", "args": (FORGED,), "exc_info": sys.exc_info()})
    first, *rest = logs.SafeFormatter().format(record).splitlines()
    assert first == f"Model {repr(FORGED)[1:-1]}"
    assert "Traceback" in rest[0]
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_the_log_rotates_and_keeps_a_bounded_number_of_files(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ainode")
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logs, "ROTATE_AT_BYTES", 200)
    logs.log_to_file(Settings(tmp_path))
    for number in range(100):
        logging.getLogger("ainode.test").info("Line %d", number)
    logging.root.handlers[0].close()
    assert len(list((tmp_path / "logs").iterdir())) == 1 + logs.NUM_OLD_LOGS
    assert (tmp_path / "logs/ainode.log").read_text().endswith("INFO ainode.test: Line 99\n")
