import json
import subprocess
import sys


def score(folder, rows, *arguments):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "jumar", "score", "rows.jsonl", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def test_rows_come_back_in_order_with_their_rewards(tmp_path):
    rows = [{"id": n, "response": text, "answer": "7 + 8\n#### 15"} for n, text in enumerate(["It is 15.", "", "16"])]
    status, printed, _ = score(tmp_path, rows, "--reward", "math")
    assert (status, printed) == (0, [row | {"reward": reward} for row, reward in zip(rows, [1, 0, 0], strict=True)])


def test_an_error_is_null_and_a_rewards_prints_stay_out_of_the_json(tmp_path):
    (tmp_path / "my.py").write_text("print('hi')\ndef f(r, row):\n    print(row['messages'])\n    return 1 / int(r)")
    rows = [{"prompt": "?", "tag": "a", "response": text} for text in "20"]
    status, printed, message = score(tmp_path, rows, "--reward", "{a: 'my.py:f'}", "--grading", "{workers: 1}")
    assert (status, [row["reward"] for row in printed]) == (1, [0.5, None])
    assert "ZeroDivisionError" in printed[1]["error"] and "rows.jsonl:2" in message


def test_a_faulty_row_is_named_before_any_grading(tmp_path):
    rows = [{"response": "x" * 1000, "ground_truth": "A"}] * 600 + [{"response": "A"}]
    status, printed, message = score(tmp_path, rows, "--reward", "choice")
    assert (status, printed) == (2, []) and "rows.jsonl:601" in message and "Traceback" not in message
