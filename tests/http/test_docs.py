"""Runs the examples of the HTTP, Nixtla and operations pages, on a free port and the tiny Chronos-2."""

import asyncio
import re
import shutil

import pytest

from ainode.errors import AinodeError
from tests.support.paths import ROOT
from tests.support.waiting import until

PAGES = {name: (ROOT / f"docs/{name}.md").read_text() for name in ("http", "nixtla", "operations")}
EXAMPLES = re.findall(r"^```(sh|python)\n(.*?)^```", "".join(PAGES.values()), re.DOTALL | re.MULTILINE)
# A test must not build an image, or start a container, on its host.
EXAMPLES = [(language, code) for language, code in EXAMPLES if "docker" not in code]


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=[f"example {n}" for n, _ in enumerate(EXAMPLES, 1)])
async def test_an_example_runs(client, node, language, code, monkeypatch):
    monkeypatch.setattr("ainode.http.nixtla.inquiry.DEFAULT_MODEL", "chronos2_tiny")
    await until(lambda: node.health().ready)
    code = code.replace("10811", str(client.base_url.port)).replace("chronos2", "chronos2_tiny")
    if language == "python":
        await asyncio.to_thread(exec, code, {})
        return
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    shell = await asyncio.create_subprocess_exec("sh", "-ec", code, stdout=asyncio.subprocess.PIPE)
    output, _ = await shell.communicate()
    assert shell.returncode == 0, output
    assert b"event: error" not in output


def test_every_error_code_is_listed_under_its_status():
    for kind in AinodeError.__subclasses__():
        if kind.code != "cancelled":
            assert re.search(rf"\| [^|]*{kind.http_status}[^|]* \| .*`{kind.code}`", PAGES["http"]), kind.code


def test_the_metrics_listed_are_those_that_exist(node):
    families = node.metrics.registry.collect()
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"`(ainode_\w+)`", PAGES["operations"])) == names
