"""The examples of real jobs, with a scripted model and real tools, and the jobs of `make eval`."""

import csv
import re
from collections import Counter

import pytest

from agency.evals import Report
from agency.testing import FakeServer, Fault

from support.helpers import ROOT, calling, run_python
from support.servers import need_bubblewrap
from support.systems import filled

pytestmark = pytest.mark.slow

JOBS = ROOT / "examples/jobs"
YES = filled(opinion="Fine.", approved=True)


@pytest.fixture
def run_job(server, tmp_path):
    """Run an example, and return the text of the file that it made and what it showed of its work."""

    def run_job(example, output, *replies):
        need_bubblewrap()
        server.add(*replies)
        env = {"OPENAI_BASE_URL": server.url}
        ran = run_python(JOBS / example, "--model", "openai:m", cwd=tmp_path, env=env)
        assert ran.returncode == 0, ran.stderr
        [file] = tmp_path.glob(f"workspace/*/{output}")
        assert file.read_text().strip() in ran.stdout
        return file.read_text(), ran.stderr

    return run_job


def test_react_reports_on_a_table_that_it_never_reads_itself(run_job, server):
    code = """import collections, csv
totals = collections.Counter()
for row in csv.DictReader(open("sales.csv")):
    totals[row["region"]] += int(row["units"]) * float(row["unit_price"])
with open("report.md", "w") as file:
    file.writelines(f"| {region} | {total} |\\n" for region, total in totals.most_common())"""
    steps = [filled(thought="x", action=a, input=i) for a, i in [("python", code), ("final_answer", "Done.")]]
    text, _ = run_job("sales_report.py", "report.md", *steps)
    totals = Counter()
    for row in csv.DictReader((JOBS / "inputs/sales/sales.csv").read_text().splitlines()):
        totals[row["region"]] += int(row["units"]) * float(row["unit_price"])
    assert re.findall(r"\| (\w+) \| (\S+) \|", text) == [(r, str(total)) for r, total in totals.most_common()]
    assert "toaster" not in str(server.requests[-1].body)


def test_the_task_loop_writes_an_faq(run_job, server):
    reads = [calling("files", name, action="read", path=f"{name}.txt") for name in ("questions", "terms")]
    met = filled(lacking="Nothing", met=True, tasks=[], deliverable=[1])
    assert run_job("write_faq.py", "faq.md", *reads, "# FAQ", met)[0] == "# FAQ"
    assert all(text in str(server.requests[2].body) for text in ("Is shipping free?", "4.90 euros"))


@pytest.mark.integration
@pytest.mark.usefixtures("real_embedder")
def test_a_program_answers_from_a_handbook(run_job, server):
    replies = [filled(query="hotel cost"), filled(reason="x", answer="YES"), "160 euros."]
    text, _ = run_job("ask_handbook.py", "answer.md", *replies, filled(filename="answer.md", content="160."))
    assert (text, "160 in a capital city" in str(server.requests[2].body)) == ("160.", True)


def test_a_society_fixes_code_in_twelve_calls(run_job, server):
    def plan(*actions):
        return filled(steps=[{"action": action, "goal": "x"} for action in actions])

    def files(**arguments):
        return {"tool": "files", "input": filled(**arguments)}

    words = "'-'.join(''.join(c for c in title.lower() if c.isalnum() or c == ' ').split())"
    edit = files(action="edit", path="slug.py", old='title.lower().replace(" ", "-")', new=words)
    check = {"tool": "python", "input": "import subprocess\nsubprocess.getoutput('python3 check.py')"}
    text, shown = run_job(
        "fix_code.py",
        "slug.py",
        plan("invite", "talk"),
        filled(name="Ann", persona="You mend Python.", tools=["python", "files"]),
        filled(to="Ann", message="Fix slug.py until check.py prints PASS."),
        *[plan("use", "use"), YES],
        filled(**files(action="read", path="slug.py"), more_calls=[files(action="read", path="check.py")]),
        *[filled(**edit, more_calls=[check]), YES],
        *[YES, "It passes.", YES, "Ann has fixed it."],
    )
    assert (words in text, re.findall(r"result: .(FAIL|PASS)", shown)) == (True, ["PASS"])
    assert len(server.requests) <= 12


def test_microagents_convert_a_file(run_job):
    code = """import csv, json
with open("stock.csv", "w", newline="") as file:
    csv.writer(file).writerows(item.values() for item in json.load(open("stock.json")) if item["count"])"""
    delegate = filled(action="delegate", purpose="Reformat data as JSON, CSV or Markdown", input="x")
    done = filled(action="answer", input="Done.")
    replies = [delegate, filled(action="python", input=code), done, filled(criticism="x", score=5), done]
    text, _ = run_job("convert_stock.py", "stock.csv", *replies)
    assert text == 'kettle,A1,14\n"lamp, brass",B4,31\nchair,C1,6\n'


def test_the_evaluation_counts_only_right_results(server, tmp_path):
    server.add("Final Answer: 1,266,871", "Final Answer: 7^11", "Final Answer: 73510")
    server.add(
        "Action: files\n" + filled(action="list"), "Final Answer: No idea.", "Final Answer: It is ready."
    )
    env = {"OPENAI_BASE_URL": server.url}
    words = [ROOT / "evals/run.py", "openai:m", "--only", "react", "--cache", "cache"]
    ran = run_python(*words, "--out", "old.json", cwd=tmp_path, env=env)
    trials = Report.load(tmp_path / "old.json").trials
    assert [trial.scores["right"].value for trial in trials] == [1, 0, 0, 0, 0]
    assert [trial.calls for trial in trials] == [1, 1, 1, 2, 1]
    again = run_python(*words, "--baseline", "old.json", cwd=tmp_path, env=env)
    for run in (ran, again):
        assert "| react | 1 of 5 | 0.20 (0.00 to 0.72) | 5 | 6 | 60 | 30 |" in run.stdout
    assert "right: cannot tell from 5 cases, +0.00" in again.stdout


def test_the_evaluation_compares_each_system_with_a_baseline_though_the_model_takes_no_tools(tmp_path):
    def model(received):
        return Fault.status(400, "m does not support tools") if "tools" in received.body else answer

    words = [ROOT / "evals/run.py", "openai:m", "--only", "agent", "react"]
    with FakeServer(default=model) as server:
        env, answer = {"OPENAI_BASE_URL": server.url}, "Final Answer: No idea."
        run_python(*words, "--out", "old.json", cwd=tmp_path, env=env)
        answer = "Final Answer: 1266871"
        ran = run_python(*words, "--baseline", "old.json", cwd=tmp_path, env=env)
    assert Report.load(tmp_path / "old.json").complete
    assert re.search(r"\| agent \| 0 of 2 .* \| \+0.00 \(.*\) on 2: cannot tell", ran.stdout)
    assert re.search(r"\| react \| 1 of 5 .* 5 \| 50 \| 25 \| \+0.20 \(.*\) on 5: cannot tell", ran.stdout)


def test_the_evaluation_runs_a_plain_agents_tools_on_the_jobs_files(server, tmp_path):
    def say_the_result(request):
        return request.body["messages"][-1]["content"]

    total = "sum(int(line.split(',')[1]) for line in open('orders.csv').readlines()[1:])"
    server.add(
        calling("python", code="4817 * 263"), say_the_result, calling("python", code=total), say_the_result
    )
    need_bubblewrap()
    env = {"OPENAI_BASE_URL": server.url}
    ran = run_python(ROOT / "evals/run.py", "openai:m", "--only", "agent", cwd=tmp_path, env=env)
    assert "| agent | 2 of 2 | 1.00 (0.16 to 1.00) | 2 | 4 |" in ran.stdout
