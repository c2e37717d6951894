"""The web page as a whole: the first run, the key, the layout and its accessibility."""

import re
import shutil
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys

from speechrt_app.loading import converted
from tests.helpers.browser import CLIP
from tests.support import VIBE, eventually

VISIBLE_CONTROLS = """return [...document.querySelectorAll("input, select, textarea, button, a, summary, audio")]
  .filter((control) => control.checkVisibility())"""


def test_the_first_run_leads_from_no_voices_to_speech(tab, other_gateway, tmp_path):
    mini = converted("mini")
    folder = shutil.copytree(mini.path, tmp_path / "mini", ignore=shutil.ignore_patterns("voices", "torch-*"))
    page = tab.open(other_gateway(replace(mini, path=folder)).url)
    assert "no voices yet" in page["welcome"].text and "import" not in page["welcome"].text
    assert not page["hear"].is_enabled() and not page["remove"].is_displayed()
    page.speak("Hello.")
    page.wait_for("notices", "There is no voice yet")
    page["start"].click()
    assert page.browser.switch_to.active_element == page["record"]
    page.save("first")
    page.wait_for("voice-status", "Saved first. Press Speak")
    assert not page["welcome"].is_displayed() and page.value("voice") == "first"
    page.speak("Hello.")
    page.wait_for("status", "Done.")
    assert not page["notices"].text


def test_a_model_that_cannot_clone_says_how_to_get_a_voice(tab, other_gateway):
    page = tab.open(other_gateway(converted(VIBE)).url)
    assert "speechrt voices import" in page["welcome"].text
    assert not any(page[name].is_displayed() for name in ("start", "add", "instructions", "vocabulary"))


def test_a_key_works_without_pressing_use_and_lasts_for_the_tab(tab, other_gateway):
    url = other_gateway(api_keys=["sk-right"]).url
    page = tab.open(url)
    assert page["status"].text == "This server needs an API key."
    page.paste("key", "密钥")
    page["use-key"].click()
    page.wait_for("key-status", "That API key is wrong.")
    page.paste("key", "sk-right")
    page.speak("Hello.")
    page.wait_for("status", "Done.")
    assert "linda" in page["voice"].text and not page["unlock"].is_displayed()

    page.open(url).save("keyed")
    page.wait_for("voice-status", "Saved keyed.")
    assert page.run("return localStorage.length + document.cookie.length") == 0


@pytest.fixture
def full_page(page):
    """The page with a saved voice of the longest name, a result, a notice and a clip's preview."""
    page.save("W" * 80)
    page.wait_for("voice-status", "Saved")
    page["file"].send_keys(str(CLIP))
    page.speak("Hello " + "x" * 60)
    page.wait_for("notices", "xxx")
    eventually(page["result"].is_displayed)
    page["stop"].click()
    yield page
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_fits_a_phone_a_keyboard_and_a_screen_reader_with_nothing_from_outside(full_page, served):
    page = full_page
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert page.run("const root = document.documentElement; return root.scrollWidth - root.clientWidth") == 0
    controls = page.run(VISIBLE_CONTROLS)
    assert len(controls) > 15
    for control in controls:
        box = control.rect
        assert min(box["width"], box["height"]) >= 44 and box["x"] + box["width"] <= 360, control.get_attribute("id")
        assert control.accessible_name, control.get_attribute("id")
    assert {page[name].aria_role for name in ("status", "voice-status", "notices")} == {"status"}

    page.run("window.reached = new Set(); addEventListener('focusin', (event) => reached.add(event.target))")
    page["text"].click()
    ActionChains(page.browser).send_keys(Keys.TAB * 25).perform()
    assert set(page.run("return [...reached]")) >= {control for control in controls if control.is_enabled()}

    loaded = page.run('return performance.getEntriesByType("resource").map((entry) => entry.name)')
    assert loaded and all(re.match(f"(blob:)?{served.url}/", url) for url in loaded)
