from tests.gpu.check import Step, run_steps


def test_the_table_has_a_row_for_every_step_and_any_failure_fails_the_whole(capsys):
    on_cpu = ["-c", "import sys; print('Device: cpu.', file=sys.stderr); print('one')"]
    steps = [
        Step("crashes", ["-c", "raise SystemExit(3)"]),
        Step("elsewhere", on_cpu, "cuda"),
        Step("wrong", on_cpu, "cpu", lambda output: f"it said {output.strip()}"),
        Step("garbled", on_cpu, "cpu", float),
        Step("right", on_cpu, "cpu", lambda output: None),
    ]
    assert run_steps(steps, "title") == 1
    rows = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()[-5:]]
    assert [row[:2] for row in rows] == [[step.name, "FAIL"] for step in steps[:4]] + [["right", "pass"]]
    assert [row[3] for row in rows[:3]] == ["exit status 3", "it did not run on cuda", "it said one"]
    assert all(float(row[2]) >= 0 for row in rows)
    assert run_steps(steps[-1:], "title") == 0
