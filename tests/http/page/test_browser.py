"""The page in a real browser, against a real node."""

import asyncio
import io
import os
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from playwright.async_api import expect

from tests.support.http import question, serving
from tests.support.paths import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


async def visit(page, client, view=""):
    await page.goto(f"{client.base_url}/?model=chronos2_tiny{view}")


async def open_file(page, name, text):
    await page.set_input_files("#file-input", {"name": name, "mimeType": "text/csv", "buffer": text.encode()})


async def downloaded(page):
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Download CSV").click()
    return Path(await (await download.value).path()).read_text()


async def tab_to(page, selector):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await page.locator(selector).evaluate("target => target === document.activeElement"):
            return
    pytest.fail(f"The Tab key does not reach {selector}")


async def test_an_example_is_forecast_and_read_by_pointer_and_keyboard(page, client):
    await visit(page, client)
    await tab_to(page, "#examples button:first-child")
    await page.keyboard.press("Enter")
    await expect(page.locator("#status")).to_contain_text("Forecast 2 series")
    await expect(page.locator("#set-time option:checked")).to_have_text("date (found)")
    await expect(page.locator(".chip bdi")).to_have_text(["shop", "sales"])
    await expect(page.get_by_label("Frequency", exact=True)).to_have_attribute("placeholder", "D (found)")
    result = pd.read_csv(io.StringIO(await downloaded(page)))
    assert list(result.columns) == ["shop", "date", "forecast", "q0.1", "q0.9"]

    await page.focus("#search")
    await page.keyboard.press("ArrowDown")
    await expect(page.locator("#series-name")).to_have_text("station")
    await tab_to(page, "#chart")
    await page.keyboard.press("End")
    tooltip = page.locator("#tooltip")
    await expect(tooltip).to_contain_text("6 Jul 2025")
    shown = re.findall(r"-?[\d,]+\.\d+", await tooltip.inner_text())
    assert [float(each.replace(",", "")) for each in shown] == pytest.approx(list(result.iloc[-1, 2:]), abs=0.06)
    await page.keyboard.press("Home")
    first = pd.read_csv(ROOT / "examples/sales.csv").query("shop == 'station'").iloc[0]
    await expect(tooltip).to_have_text(re.compile(rf"6 Jan 2025\s*sales {first['sales']}\.0"))

    await page.get_by_role("button", name="All", exact=True).click()
    box = await page.locator(".u-over").bounding_box()
    left, middle, y = box["x"] + 1, box["x"] + box["width"] / 2, box["y"] + 50
    await page.mouse.move(left, y)
    await expect(tooltip).to_contain_text("6 Jan 2025")
    await page.mouse.move(middle, y)
    halfway = re.compile("[5-8] Apr 2025")
    await expect(tooltip).to_contain_text(halfway)
    await page.mouse.down()
    await page.mouse.move(middle + 100, y, steps=2)
    await page.mouse.up()
    await page.mouse.move(left, y)
    await expect(tooltip).to_contain_text(halfway)

    await page.get_by_label("Forecast", exact=True).press("ArrowRight")
    await expect(page.locator("#numbers td:first-child")).to_have_text(["chronos2_tiny", "Seasonal naive"])
    assert list(pd.read_csv(io.StringIO(await downloaded(page)))["model"]) == ["chronos2_tiny", "seasonal_naive"]


async def test_a_dropped_file_is_mended_beside_its_message_and_its_text_stays_text(page, client, tmp_path):
    name = '-it\'s $(my) "file".csv'
    days = [(month, day) for month in (1, 2) for day in range(1, 13)]
    rows = [f"{shop};{month:02}/{day:02}/2024;{day % 5};{day}" for shop in (MARKUP, "=1+1") for month, day in days]
    (tmp_path / name).write_text(text := "\n".join(["shop;date;y;<b>rain</b>, 'mm'", *rows]))
    await visit(page, client)
    script = "([name, text]) => { const d = new DataTransfer(); d.items.add(new File([text], name)); return d; }"
    await page.dispatch_event("body", "drop", {"dataTransfer": await page.evaluate_handle(script, [name, text])})

    await expect(page.locator("#set-date_order")).to_have_attribute("aria-invalid", "true")
    await page.locator("#error-date_order").get_by_role("button", name="month, day, year").click()
    await expect(page.locator("#status")).to_contain_text("Forecast 2 series")
    await expect(page.locator("#set-date_order option:checked")).to_have_text("month, day, year")
    await page.select_option("#set-past_covariates", label="<b>rain</b>, 'mm'")
    await page.fill("#set-horizon", "3")
    await page.keyboard.press("Enter")
    await expect(page.locator("#command")).to_contain_text("--horizon 3")
    await expect(page.locator("#file-facts")).to_contain_text("covariates")
    await expect(page.locator("#series-name")).to_have_text(MARKUP)
    await expect(page.locator("#notes .warning").last).to_contain_text("leading apostrophe")
    assert await page.locator("main img, main b").count() == 0

    expected = pd.read_csv(io.StringIO(await downloaded(page)))
    assert list(expected["shop"]) == [MARKUP] * 3 + ["'=1+1"] * 3
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "NO_PROXY": "127.0.0.1"}
    for tool in "ainode", "curl":
        await page.get_by_label(tool, exact=True).check()
        await page.click("#copy")
        command = await page.evaluate("navigator.clipboard.readText()")
        assert command.startswith(tool)
        shell = await asyncio.create_subprocess_exec("sh", "-c", command, cwd=tmp_path, env=environment)
        assert await shell.wait() == 0
        (written,) = tmp_path.glob("*-forecast.csv")
        pd.testing.assert_frame_equal(pd.read_csv(written), expected, rtol=1e-4)
        written.unlink()


async def test_all_that_is_said_is_shown_and_one_target_or_an_advised_option_takes_one_step(page, client):
    await visit(page, client)
    rows = [f"2023,{day},{day},{day % 7},{5 * (day % 9 == 0)}" for day in range(1, 61)]
    await open_file(page, "parts.csv", "\n".join(["YEAR,DOY,rain,wind,sold", *rows]))
    await expect(page.locator("#status")).to_contain_text("Forecast 3 series")
    await expect(page.locator("#file-facts")).to_have_text(re.compile(r"The time is made of 'YEAR'.*\. 3 series"))

    await page.select_option("#set-target", label="Only sold")
    await expect(page.locator("#status")).to_contain_text("Forecast 1 series")
    await page.locator("#notes").get_by_role("button", name="point=mean").click()
    await expect(page.locator("#command")).to_contain_text("--option point=mean --target sold")
    await page.fill("#set-holidays", "US")
    await page.keyboard.press("Enter")
    await expect(page.locator("#notes")).to_contain_text("Holidays in US")

    await page.get_by_label("Alarms", exact=True).check()  # The forecast's options must not get in the detector's way.
    await expect(page.locator("#status")).to_contain_text("Found")


async def test_alarms_in_a_narrow_window(page, client):
    await page.set_viewport_size({"width": 340, "height": 700})
    await visit(page, client)
    await page.get_by_role("button", name="Pump sensors").click()
    await expect(page.locator("#status")).to_contain_text("Found")
    events = pd.read_csv(io.StringIO(await downloaded(page)))
    own = events[events["pump_id"] == await page.inner_text("#series-name")]
    await expect(page.locator("#numbers td:nth-child(3)")).to_have_text(list(own["kind"]))
    assert "spike" in set(events["kind"])
    for view, shown in ("Your data", "#chart canvas"), ("Node", "#models li"):
        await page.get_by_role("link", name=view, exact=True).click()
        await expect(page.locator(shown).first).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 340


async def test_long_work_shows_progress_and_is_cancelled_and_thousands_of_series_are_searched(page, client, node):
    await visit(page, client)
    await open_file(page, "many.csv", "id,t,y\n" + "".join(f"s{n // 8},{n % 8},{n}\n" for n in range(8 * 2000)))
    await expect(page.locator("#status")).to_contain_text("Forecast 2,000 series")
    assert await page.get_by_role("option").locator("bdi").count() < 200
    await page.fill("#search", "s199")
    await expect(page.locator("#series-count")).to_have_text("11 matches")
    await expect(page.locator("#series-name")).to_have_text("s199")

    await page.fill("#set-horizon", "9000")
    await page.keyboard.press("Enter")
    await expect(page.locator("#status")).to_have_text(re.compile(r"[\d,]+ of 2,000 forecasts done"))
    assert 0 < await page.locator("#progress").evaluate("bar => bar.value") < 1
    before = node.metrics.value("ainode_errors_total", code="cancelled")
    await page.get_by_role("button", name="Cancel").click()
    await until(lambda: node.metrics.value("ainode_errors_total", code="cancelled") > before)
    await expect(page.locator("#status")).to_have_text("Cancelled")
    await expect(page.locator("#numbers")).to_be_hidden()
    assert node.metrics.value("ainode_queue_depth") == 0


async def test_the_node_view_is_live_and_loads_and_unloads(page, client, node):
    await node.load_model("timer_tiny")
    await visit(page, client, "#node")
    row = page.locator("#models li", has_text="timer_tiny")
    await expect(page.locator("#devices strong")).to_have_text(["cpu"])
    await row.get_by_role("button", name="Unload timer_tiny").click()
    await expect(row).to_contain_text("Downloaded")
    assert "timer_tiny" not in node.loaded_models()["cpu"]
    await page.keyboard.press("Enter")  # The focus has stayed on the button.
    await expect(row).to_contain_text("Loaded on cpu")

    await client.post("/v1/forecast", json=question())
    figures = page.locator(".tile strong")
    await expect(figures.first).to_have_text(re.compile(r"[\d.]*[1-9][\d.]* series/s"))
    await expect(figures).to_have_text([re.compile(each) for each in ("series", r"\d m?s", "0 requests", r"\d [MG]iB")])


async def test_a_key_is_asked_for_and_gives_only_its_own_rights(page, node):
    async def give(key, because):
        await expect(page.locator("#key-reason")).to_contain_text(because)
        await expect(page.locator("#key-input")).to_be_focused()
        await page.keyboard.type(key)
        await page.keyboard.press("Enter")

    await node.load_model("timer_tiny")
    async with serving(node, http_api_keys=("user-key",), http_admin_keys=("admin-key",), max_message_mib=1) as client:
        await visit(page, client, "#node")
        await give("wrong", "needs a key")
        await give("user-key", "not valid")
        await page.get_by_role("button", name="Unload timer_tiny").click()
        await expect(page.locator("#key-reason")).to_contain_text("admin key")
        await page.keyboard.press("Escape")
        await expect(page.locator("#models").get_by_role("alert")).to_contain_text("admin key")
        assert "timer_tiny" in node.loaded_models()["cpu"]
        await page.get_by_role("button", name="Unload timer_tiny").click()
        await give("admin-key", "admin key")
        await until(lambda: "timer_tiny" not in node.loaded_models()["cpu"])

        await open_file(page, "large.csv", "y\n" + "1\n" * 2**20)
        await expect(page.locator("#failure")).to_contain_text("ain_max_message_mib")
        assert "admin-key" not in await page.content() + page.url
