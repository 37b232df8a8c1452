"""`local/...` with real llama.cpp, on a tiny model that the test builds."""

import hashlib
import os
import shutil
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import must, play, saying, write_experiment

import evalmatrix as em

pytestmark = pytest.mark.slow
WIDTH = 32
POLITE = {"id": "polite", "type": "must_not_happen", "description": "Swears", "check": {"says": "darn it"}}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its layer barely matters, so it answers any token with the letter `a`, and that letter with the end."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    file = tmp_path_factory.mktemp("model") / "tiny.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(1)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    writer.add_chat_template(TEMPLATE)
    output = np.zeros((len(tokens), WIDTH), np.float32)
    embedding, letter, end = np.ones_like(output), 3 + ord("a"), 2
    output[letter], output[end], embedding[letter] = 1, -1, -1
    writer.add_tensor("output.weight", output)
    writer.add_tensor("token_embd.weight", embedding)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    random = np.random.default_rng(0)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.normal(0, 0.01, (WIDTH, WIDTH)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def local(file, **params):
    return {"name": f"local/{file}", "params": {"max_tokens": 5, "n_threads": 1, **params}}


def listening():
    """This process's listening sockets, as Linux lists them."""
    mine = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine}


def test_it_answers_under_complete_with_tokens_and_no_cost(tiny):
    c = play({"model": local(tiny)}, [POLITE], {"script": ["Hi", "Again"], "goal": None})
    assert (c.verdict, [m.content for m in c.messages]) == ("pass", ["Hi", "a", "Again", "a"])
    assert [(call.role, call.tokens_out, call.cost) for call in c.calls] == [("agent", 2, 0)] * 2
    assert c.calls[1].tokens_in > c.calls[0].tokens_in > 0


def test_a_judge_is_held_to_the_schema_and_a_cut_reply_is_unknown(tiny):
    c = play(saying("Hello"), [must("x", "y")], {"script": ["Hi"], "goal": None}, judge=local(tiny, max_tokens=20))
    assert (c.verdict, c.fault) == ("unknown", "judge")
    assert c.audits[0].reply.strip("` \njson").startswith("{")


def test_a_prompt_beyond_the_context_says_so(tiny):
    c = play({"model": local(tiny, n_ctx=256)}, [POLITE], {"script": ["word " * 500], "goal": None})
    assert (c.verdict, c.calls[0].retries) == ("unknown", 0)
    assert "exceeds the model's context" in c.reason


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's socket table")
def test_roles_share_one_port_on_loopback_that_needs_a_key_and_closes(tiny):
    before, seen = listening(), []

    def look(messages):
        for address in listening() - before:
            host, _, port = address.partition(":")
            request = urllib.request.Request(f"http://127.0.0.1:{int(port, 16)}/v1/chat/completions", b"{}")
            with pytest.raises(urllib.error.HTTPError) as refusal:
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
            seen.append((host, refusal.value.code))
        return "Hello"

    scenario = {"name": "s", "script": ["Hi"], "criteria": [POLITE]}
    agents = {"a": {"model": local(tiny)}, "b": {"model": local(tiny, seed=1)}, "look": look}
    em.run(em.Experiment(agents=agents, scenarios=[scenario]))
    assert seen == [("0100007F", 401)]
    assert listening() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.gguf", "there is no file"),
        ("models/sub/missing.gguf", "there is no file"),
        ("owner/repository", "local/OWNER/REPOSITORY/FILE.gguf"),
        ("text.gguf", "is not a GGUF file"),
        ("cut.gguf", "llama.cpp cannot load"),
    ],
)
def test_a_wrong_file_is_refused_before_the_run(tiny, name, message):
    Path("models").mkdir()
    Path("text.gguf").write_text("version https://git-lfs")
    Path("cut.gguf").write_bytes(tiny.read_bytes()[:9000])
    with pytest.raises(em.InputError, match=message):
        play({"model": local(name)}, [POLITE], {"script": ["Hi"]})


def test_a_hub_file_is_downloaded_once_and_the_output_stays_clean(tiny, cli_process, monkeypatch):
    data, asked = tiny.read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append((self.command, self.path))
            self.send_response(200 if self.path.endswith("/acme/tiny/resolve/main/q/tiny.gguf") else 404)
            for header in {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(data).hexdigest()}.items():
                self.send_header(*header)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub/cache").absolute()))
        scenario = {"name": "s", "script": ["Hi"], "criteria": [POLITE]}
        write_experiment("", agent={"model": local("acme/tiny/q/tiny.gguf")}, scenarios=[scenario])
        first = cli_process("run", "experiment.json", "--json")
        hub.shutdown()
    assert (first.returncode, first.stdout[0]) == (0, "{"), first.stderr
    assert "llama" not in first.stderr
    assert ("GET", "/acme/tiny/resolve/main/q/tiny.gguf") in asked
    assert cli_process("run", "experiment.json").returncode == 0  # with the Hub gone


def test_the_command_line_names_a_file_in_the_working_folder(tiny, cli):
    shutil.copy(tiny, "tiny.gguf")
    scenario = {"name": "s", "goal": "Get help", "goal_check": {"says": "Hello"}}
    write_experiment("def agent(messages): return 'Hello'", scenarios=[scenario])
    done = cli("run", "experiment.json", "--model", "local/tiny.gguf", "--max-cost", 1)
    assert done.returncode == 0, done.stderr
    assert list(em.load().messages["content"]) == ["a", "Hello"]
