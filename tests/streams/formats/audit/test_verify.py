import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from streams.formats.audit.hash_chain import GENESIS_HASH, create_hasher
from tests.policies.pool_driver import build_job, build_node
from tests.streams.offline.simulation.event_files import invoke_cli, invoke_cli_json, read_json_lines, write_event_file

KEYED_ENVIRONMENT = {"LOWTIDE_AUDIT_SECRET": "a-secret-of-some-length"}
PAYLOAD = {"z": 'é\u2028"', "a": [1e-7, 2.0, 1e22, {"hash": "x"}]}


def simulate_decisions(directory: Path, *flags: str, **environment: str) -> list[Any]:
    events = [build_node("n"), *(build_job(f"j{number}", 4, runtime=60, payload=PAYLOAD) for number in range(4))]
    invoke_cli_json(
        "simulate", write_event_file(directory / "events", events), "--out", directory / "out", *flags, **environment
    )
    return read_json_lines(directory / "out")


def verify_decisions(directory: Path, decisions: list[Any], *flags: str, **environment: str) -> list[tuple[str, str]]:
    """Verify `decisions` re-encoded with spaces, escapes, CRLF and a blank line. Return (kind, location) pairs."""
    (directory / "copy").write_text(
        "".join(json.dumps(decision) + "\r\n" for decision in decisions) + "\r\n", "utf-8-sig"
    )
    result = invoke_cli("audit", "verify", directory / "copy", "--json", *flags, **environment)
    findings = json.loads(result.stdout)["findings"]
    assert result.exit_code == bool(findings)
    return [(finding["kind"], finding["where"]) for finding in findings]


def rehash_without_key(decisions: list[Any], start_index: int) -> None:
    """Recompute the hashes of `decisions` from `start_index` without the secret."""
    for index in range(start_index, len(decisions)):
        audit = decisions[index]["audit"]
        audit.pop("key", None), audit.pop("hash")
        audit["prev"] = decisions[index - 1]["audit"]["hash"] if index else GENESIS_HASH
        decisions[index].pop("payload", None)
        hasher = create_hasher(None)
        hasher.update(json.dumps(decisions[index], separators=(",", ":")).encode()[:-2])
        audit["hash"] = hasher.hexdigest()


@pytest.mark.parametrize("environment", [{}, KEYED_ENVIRONMENT])
@pytest.mark.parametrize(
    ("tamper", "expected"),
    [
        (lambda decisions: None, []),
        (lambda decisions: decisions.extend(decisions[-3:]), []),
        (lambda decisions: decisions[4].update(reason="Because."), [("changed", "line 5")]),
        (lambda decisions: decisions[4].update(extra=1), [("changed", "line 5")]),
        (lambda decisions: decisions[4]["audit"].update(model="other"), [("changed", "line 5")]),
        (lambda decisions: decisions[-1].update(job="other"), [("changed", "line LAST")]),
        (lambda decisions: decisions.pop(4), [("missing", "line 5")]),
        (lambda decisions: decisions.pop(0), [("missing", "line 1")]),
        (lambda decisions: decisions.insert(6, decisions.pop(4)), [("reordered", "line 7")]),
        (lambda decisions: decisions.insert(2, {"type": "place"}), [("unsealed", "line 3")]),
    ],
)
def test_tampering_is_detected_and_located(
    tmp_path: Path, tamper: Callable[[list[Any]], None], expected: list[tuple[str, str]], environment: dict[str, str]
) -> None:
    decisions = simulate_decisions(tmp_path, **environment)
    tamper(decisions)
    expected_findings = [(kind, location.replace("LAST", str(len(decisions)))) for kind, location in expected]
    assert verify_decisions(tmp_path, decisions, **environment) == expected_findings


def test_ids_may_jump_where_the_hashes_link(tmp_path: Path) -> None:
    decisions = simulate_decisions(tmp_path)
    for index, decision in enumerate(decisions[3:]):
        decision["id"] = f"default-{10**15 + index}"
    rehash_without_key(decisions, 3)
    assert verify_decisions(tmp_path, decisions) == []
    assert verify_decisions(tmp_path, decisions[:2] + decisions[3:]) == [("missing", "line 3")]


def test_only_keyed_chain_detects_rehashing(tmp_path: Path) -> None:
    for environment, expected in (({}, []), (KEYED_ENVIRONMENT, [("unkeyed", "line 4")])):
        decisions = simulate_decisions(tmp_path, **environment)
        decisions[3]["reason"] = "Because."
        rehash_without_key(decisions, 3)
        assert verify_decisions(tmp_path, decisions, **environment) == expected


def test_decision_from_another_run_is_detected(tmp_path: Path) -> None:
    other, decisions = (
        simulate_decisions(tmp_path, "--policy", "fifo", **KEYED_ENVIRONMENT),
        simulate_decisions(tmp_path, **KEYED_ENVIRONMENT),
    )
    decisions[2] = other[2]
    assert ("changed", "line 3") in verify_decisions(tmp_path, decisions, **KEYED_ENVIRONMENT)


def test_head_detects_truncated_end_and_partial_allows_truncated_start(tmp_path: Path) -> None:
    decisions = simulate_decisions(tmp_path)
    head = invoke_cli_json("audit", "verify", tmp_path / "out")["pools"][0]["head"]
    assert verify_decisions(tmp_path, decisions[:-1], "--head", head) == [("missing", "the end")]
    assert verify_decisions(tmp_path, decisions[3:], "--head", head, "--partial") == []


def test_keyed_decisions_require_secret_and_do_not_expose_it(tmp_path: Path) -> None:
    decisions, old_secret = simulate_decisions(tmp_path, **KEYED_ENVIRONMENT), KEYED_ENVIRONMENT["LOWTIDE_AUDIT_SECRET"]
    assert (
        old_secret not in (tmp_path / "out").read_text() + invoke_cli("audit", "settings", **KEYED_ENVIRONMENT).stdout
    )
    assert "set LOWTIDE_AUDIT_SECRET" in invoke_cli("audit", "verify", tmp_path / "out").stderr
    rotated_environment = {"LOWTIDE_AUDIT_SECRET": "another-secret-entirely"}
    assert verify_decisions(tmp_path, decisions, **rotated_environment)
    assert not verify_decisions(
        tmp_path, decisions, **rotated_environment, LOWTIDE_AUDIT_OLD_SECRETS=f'["{old_secret}"]'
    )


def test_decisions_contain_settings_digest(tmp_path: Path) -> None:
    settings_digest = json.loads(invoke_cli("audit", "settings").stdout)["settings"]
    assert {decision["audit"]["settings"] for decision in simulate_decisions(tmp_path)} == {settings_digest}
    assert settings_digest not in {
        decision["audit"]["settings"] for decision in simulate_decisions(tmp_path, "--set", "objective.cost=0")
    }


def test_empty_file_is_rejected(tmp_path: Path) -> None:
    (tmp_path / "empty").touch()
    assert "holds no decision" in invoke_cli("audit", "verify", tmp_path / "empty").stderr


def test_sorted_keys_are_reported(tmp_path: Path) -> None:
    output_path = tmp_path / "decisions"
    invoke_cli(
        "simulate",
        write_event_file(tmp_path / "events", [build_node("n"), build_job("a", runtime="1h")]),
        "--out",
        output_path,
    )
    output_path.write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in read_json_lines(output_path)))
    assert "a tool sorted the keys" in invoke_cli("audit", "verify", output_path).stdout
