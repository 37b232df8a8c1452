"""Every example in the README and under docs/ runs, in a folder fresh from `evalmatrix init`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import page_runner
import pytest
from authors import author

from evalmatrix.files.starter import write_starter

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if any(page_runner.examples(page))]


@pytest.fixture
def run_page(warm_path):
    def run(page, **variables):
        return subprocess.run(
            ["warm-python", page_runner.__file__, page],
            env=os.environ | {"PATH": warm_path, "MPLBACKEND": "agg", "PYTHONDONTWRITEBYTECODE": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, server, run_page):
    write_starter(Path())
    server.other = author
    done = run_page(page, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="key-for-the-stand-in")
    if done.returncode:
        pytest.fail(done.stdout[-6000:], pytrace=False)


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("```sh\nfalse\ntrue\n```", False),
        ("```sh\nfalse | cat\n```", False),
        ("```sh\ntrue  # exits 1\n```", False),
        ("```sh\nbash -c \\\n  'exit 2'  # exits 1\n```", False),
        ("```sh\nbash -c \\\n  'exit 2'  # exits 2\n```", True),
        ("```sh\nevalmatrix runs\n```", False),
        ("```sh\nevalmatrix runs  # exits 2\n```", True),
        ("```sh\nmkdir a\ncd a\nevalmatrix init . | grep -q run\ntest -f shop.py\n```", True),
        ("```python\nimport os\nos._exit(1)\n```", False),
        ("- item\n\n  ```python\n  assert False\n  ```", False),
        ("```text\nfalse\n```", True),
        ('```sh title="a/b.txt"\nfalse\n```\n```sh\ncd a\n```\n```python\nopen("b.txt").close()\n```', True),
        ("```python\nimport asyncio\n```\n```python\nassert await asyncio.sleep(0, False)\n```", False),
        ("```python\nimport asyncio\n```\n```python\nassert await asyncio.sleep(0, True)\n```", True),
    ],
)
def test_a_broken_example_fails_its_page(text, runs, run_page):
    Path("page.md").write_text(text + "\n")
    done = run_page("page.md")
    assert (done.returncode == 0) == runs, done.stdout


def test_the_links_between_pages_resolve():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*/README.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.slow
def test_the_command_reference_is_current():
    command = [sys.executable, "-m", "typer", "evalmatrix.cli", "utils", "docs", "--name", "evalmatrix"]
    generated = subprocess.run([*command, "--title", "Commands"], capture_output=True, text=True, check=True).stdout
    assert generated.strip() == (ROOT / "docs" / "commands.md").read_text().strip(), "run `make docs`"
